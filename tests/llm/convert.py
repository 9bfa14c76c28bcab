"""Runs llama.cpp's converter on several folders in one process: `convert.py its_folder model_folder...`.

The random models' tokenizer is none that it knows, so their files get no vocabulary.
"""

import runpy
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]  # it needs the `gguf` package of its own commit
main = runpy.run_path(str(source / "convert_hf_to_gguf.py"))["main"]

from conversion.base import TextModel  # noqa: E402

with_vocabulary = TextModel.prepare_metadata


def without_vocabulary(model, vocab_only):
    model.set_vocab = lambda: (
        model.gguf_writer.add_tokenizer_model("none"),
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"]),
    )
    with_vocabulary(model, vocab_only)


TextModel.prepare_metadata = without_vocabulary
for folder in folders:
    sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", str(folder / "model.gguf")]
    main()
