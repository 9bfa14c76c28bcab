"""SmolLM2-1.7B, whose widths are the first that suit the formats with blocks of 256, and Granite MoE against llama.cpp.

The runner rounds x as "mxint8" for the K formats. With `pytest -m soak -rP`, this prints the figures in docs/models.md.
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
        ours.append(token_kls(expected, model.logits(ids)).numpy())
        theirs.append(token_kls(expected, peer.scores[:TOKENS]).numpy())
    # A quantized SmolLM2-1.7B is wrong after a text's first token whatever the rounding of x, by a KL of up to 23.
    # Those four values would decide a mean, so they are printed and not judged.
    judged = np.s_[:, 1:] if source == LARGE else np.s_[:]
    for name, kls in (("wootz", np.array(ours)), ("llama.cpp", np.array(theirs))):
        print(f"{type}, {name}: median {np.median(kls):.3g}, mean {kls.mean():.3g}, judged {kls[judged].mean():.3g}")
    assert np.median(ours) <= np.median(theirs)
    assert np.array(ours)[judged].mean() <= np.array(theirs)[judged].mean() < 0.5
