"""SmolLM2-1.7B, whose widths are the first that suit the formats with blocks of 256, and Granite MoE against llama.cpp.

The runner rounds x as "mxint8" for those. With `pytest -m soak -rP`, this prints the figures in docs/models.md.
"""

import functools

import numpy as np
import pytest
from llm.samples import TEXTS, token_kls
from sharing import gguf_file

import wootz as wz

pytestmark = pytest.mark.soak
LARGE, TOKENS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 256
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@functools.cache
def truth(source):
    """The ids of each text, and their logits with float weights, which the smaller model holds to transformers."""
    model = wz.llm.load(gguf_file(source, "BF16"), kv_dtype="float32")
    return [(ids := model.encode(text)[:TOKENS], model.logits(ids)) for text in TEXTS.values()]


@pytest.mark.parametrize(
    ("source", "type"), [(LARGE, "Q4_K_M"), (LARGE, "IQ4_XS"), (LARGE, "Q3_K_M"), (GRANITE, "Q4_K_M")]
)
def test_a_file_is_as_accurate_as_in_llama_cpp(source, type):
    llama_cpp, file = pytest.importorskip("llama_cpp"), gguf_file(source, type)
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), wz.get_num_threads())
    model, peer = wz.llm.load(file), llama_cpp.Llama(str(file), n_ctx=TOKENS, logits_all=True, verbose=False, **threads)
    ours, theirs = [], []
    for ids, expected in truth(source):
        peer.reset()
        peer.eval(ids)
        ours += token_kls(expected, model.logits(ids)).tolist()
        theirs += token_kls(expected, peer.scores[:TOKENS]).tolist()
    for summary in (np.mean, np.median):
        print(f"{type}: {summary.__name__} KL {summary(ours):.4g}, and in llama.cpp {summary(theirs):.4g}")
    assert np.mean(ours) <= np.mean(theirs) < 0.5
    assert np.median(ours) <= np.median(theirs)
