"""Runs llama.cpp's converter on several folders in one process: `convert.py its_folder model_folder...`.

The random models' tokenizer is none that it knows, so their files get no vocabulary.
"""

import re
import runpy
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]  # it needs the `gguf` package of its own commit
main = runpy.run_path(str(source / "convert_hf_to_gguf.py"))["main"]

from conversion.base import ModelBase, TextModel  # noqa: E402

with_vocabulary = TextModel.prepare_metadata


def without_vocabulary(model, vocab_only):
    model.set_vocab = lambda: (
        model.gguf_writer.add_tokenizer_model("none"),
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"]),
    )
    with_vocabulary(model, vocab_only)


def as_published(*arguments, load=ModelBase.load_hparams, **options):
    """Spells Nemotron's layers as its models came out, which the converter needs."""
    config = load(*arguments, **options)
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            config = {key: value for key, value in config.items() if not re.search("expert|moe|n_group$|topk", key)}
    return config


ModelBase.load_hparams = staticmethod(as_published)
TextModel.prepare_metadata = without_vocabulary
for folder in folders:
    sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", str(folder / "model.gguf")]
    config = (folder / "config.json").read_text()
    sys.argv += ["--no-mtp"] * ('"qwen3_5' in config or '"qwen3_next' in config)  # a random model has no such head
    if '"granitemoehybrid"' in config:  # likewise
        config = config.replace('"linear_attention"', '"mamba"').replace('"full_attention"', '"attention"')
        (folder / "config.json").write_text(config)
    main()
