"""`wootz.torch.patch` on small random models, against the same models unpatched."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from interrupts import interrupt_each_line
from llm.samples import assert_close, oracle_logits, random_ids, tiny_tokenizer
from stacks.families import CONFIGS, WINDOW, random_model
from transformers.models.llama import modeling_llama as llama

import wootz as wz
from wootz.dispatch import calls

IDS = random_ids(5 * WINDOW)


def both(family, **options):
    original = random_model(family)
    return original, wz.torch.patch(copy.deepcopy(original), **options)


@pytest.mark.parametrize("family", CONFIGS)
def test_logits(family):
    original, patched = both(family)
    ran = set()

    def note(op, *call):
        ran.add(op.name)
        with calls.intercepted(None):
            return calls.run(op, *call)

    with calls.intercepted(note):
        logits = patched(torch.tensor([IDS])).logits[0].numpy()  # with grad mode on
    assert_close(logits, oracle_logits(original, IDS))
    assert ran == {
        "embedding",
        "rms_norm",
        "linear",
        "rope",
        "attention",
        "gelu_mul" if "gemma" in family else "silu_mul",
    }
    assert set(patched.wootz_left_alone) == {"model.rotary_emb"}


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("padding", [0, 7])
def test_generate(family, options, padding):
    ids = torch.tensor([IDS[:9], [0] * padding + IDS[20 : 29 - padding]])
    settings = {
        "attention_mask": ids != 0,
        "max_new_tokens": WINDOW + 2,
        "min_new_tokens": WINDOW + 2,
        "do_sample": False,
    }
    expected, tokens = (model.generate(ids, **settings, **options) for model in both(family))
    assert tokens.tolist() == expected.tolist()


def test_pipeline():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer())
    pipelines = [transformers.pipeline("text-generation", model, tokenizer=tokenizer) for model in both("qwen3")]
    expected, text = (run("Once upon a time", max_new_tokens=8, do_sample=False) for run in pipelines)
    assert text == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("quantize", "share"), [(None, 0.05), ("q8_0", 0.1)])
def test_other_types(dtype, quantize, share):
    original = random_model("llama")
    patched = wz.torch.patch(copy.deepcopy(original).to(dtype), quantize=quantize)
    logits = patched(torch.tensor([IDS])).logits[0]
    assert logits.dtype == patched.dtype == dtype
    assert_close(logits.float().numpy(), oracle_logits(original, IDS), share)


def test_the_head_keeps_8_bits():
    _, patched = both("gemma2", quantize="q4_0")
    assert patched.lm_head.packed is patched.model.embed_tokens.packed
    assert (patched.lm_head.packed.format, patched.model.layers[1].mlp.up_proj.packed.format) == ("q8_0", "q4_0")


def test_only_that_model_changes():
    first = random_model("mistral")
    second, threads = type(first)(first.config).eval(), torch.get_num_threads()
    expected = oracle_logits(second, IDS)
    assert wz.torch.patch(first) is first
    oracle_logits(first, IDS)
    with calls.intercepted(lambda op, *_: pytest.fail(f"the other model called {op.name}")):
        assert (oracle_logits(second, IDS) == expected).all()
    assert torch.get_num_threads() == threads


def test_torchs_threads_rest_within_the_model():
    _, patched = both("llama")
    seen = []
    patched.model.layers[0].register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    patched(torch.tensor([IDS]))
    assert seen == [1]


def test_torchs_threads_are_the_callers_alone_and_come_back_after_ctrl_c():
    _, patched = both("llama")
    seen, threads = [], torch.get_num_threads()

    def look_from_another_thread(*_):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(torch.get_num_threads).result())

    patched.model.layers[0].register_forward_hook(look_from_another_thread)
    torch.set_num_threads(3)
    try:
        for place in interrupt_each_line(lambda: patched(torch.tensor([IDS[:2]])), within=["torch.threads"]):
            assert torch.get_num_threads() == 3, place
    finally:
        torch.set_num_threads(threads)
    assert set(seen) == {3}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_no_second_copy_is_held(family):
    model = random_model(family)
    matrices = [weakref.ref(x.untyped_storage()) for x in model.parameters() if x.ndim == 2]
    wz.torch.patch(model)
    gc.collect()
    assert matrices
    assert not any(matrix() is not None for matrix in matrices)


def test_it_says_what_it_left_alone():
    class Adapted(torch.nn.Linear):
        pass

    original = random_model("llama", hidden_act="relu")
    original.model.layers[1].self_attn.v_proj.__class__ = Adapted
    with pytest.warns(
        wz.FallbackWarning, match="torch still runs model.layers.0.mlp, which has an activation .* 2 more"
    ):
        patched = wz.torch.patch(copy.deepcopy(original))
    assert patched.wootz_left_alone["model.layers.1.self_attn.v_proj"] == "is a Adapted"
    assert_close(oracle_logits(patched, IDS), oracle_logits(original, IDS))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_saving_writes_the_original_checkpoint(family, tmp_path):
    for name, model in zip(("original", "patched"), both(family), strict=True):
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "patched" / file).read_bytes() == (tmp_path / "original" / file).read_bytes()


def test_saving_a_quantized_model_writes_nothing(tmp_path):
    original, patched = both("llama", quantize="q8_0")
    for model in (patched, patched.model, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        with pytest.raises(ValueError, match="which a state dict cannot hold"):
            model.save_pretrained(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    patched.save_pretrained(tmp_path, state_dict=original.state_dict())
    assert (tmp_path / "model.safetensors").exists()


def test_pushing_a_quantized_model_is_refused_before_transformers_starts(monkeypatch):
    _, patched = both("llama", quantize="q8_0")
    monkeypatch.setattr(type(patched), "push_to_hub", lambda *_: pytest.fail("it would create a repository"))
    with pytest.raises(ValueError, match="which a state dict cannot hold"):
        patched.push_to_hub("nobody/nothing")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_patched_model_works(duplicate):
    original, patched = both("gemma2")
    twin = duplicate(patched)
    del patched
    gc.collect()
    assert_close(oracle_logits(twin, IDS), oracle_logits(original, IDS))


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_another_process_keeps_the_masks(quantize, tmp_path):
    _, patched = both("mistral", quantize=quantize)
    ids = torch.tensor([IDS, [0] * 7 + IDS[7:]])
    torch.save((patched, ids, patched(ids, attention_mask=ids != 0).logits), tmp_path / "saved")
    script = """
import sys, torch
model, ids, logits = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(ids, attention_mask=ids != 0).logits, logits)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], check=True)


def test_forward_keeps_its_signature():
    original, patched = both("gemma3_text")
    for theirs, ours in zip(original.modules(), copy.deepcopy(patched).modules(), strict=True):
        if "forward" in vars(ours):
            assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("hook", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_the_activation_runs(family, hook):
    original, patched = both(family)
    for model in (original, patched):
        getattr(model.model.layers[0].mlp.act_fn, hook)(lambda _, inputs, *__: -inputs[0])
    assert_close(oracle_logits(patched, IDS), oracle_logits(original, IDS))


def test_a_hook_on_every_module_sees_the_activation():
    original, patched = both("llama")
    kind = type(original.model.layers[0].mlp.act_fn)
    with torch.nn.modules.module.register_module_forward_hook(lambda x, _, out: -out if type(x) is kind else out):
        assert_close(oracle_logits(patched, IDS), oracle_logits(original, IDS))


def _negated(module, query, key, *others, attend=llama.eager_attention_forward, **options):
    return attend(module, query, -key, *others, **options)


def _register_attention(model, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "negated", _negated)
    model.set_attn_implementation("negated")


def _knock_out(_, arguments, options):
    return arguments, options | {"attention_mask": options["attention_mask"] - 1e9 * (torch.arange(len(IDS)) == 1)}


class _AddsItsMask(llama.LlamaAttention):
    def forward(self, hidden_states, attention_mask, **_):
        scores = hidden_states @ hidden_states.mT / 64
        return (scores if attention_mask is None else scores + attention_mask[:, 0]).softmax(-1) @ hidden_states, None


@pytest.mark.parametrize(
    "customize",
    [
        _register_attention,
        lambda _, monkeypatch: monkeypatch.setattr(llama, "eager_attention_forward", _negated),
        lambda model, _: model.model.layers[1].self_attn.register_forward_pre_hook(_knock_out, with_kwargs=True),
        lambda model, _: setattr(model.model.layers[1].self_attn, "__class__", _AddsItsMask),
    ],
    ids=["registered", "put into the file", "a hook", "a class"],
)
def test_attention_that_the_user_has_a_hand_in_is_kept(customize, monkeypatch):
    model = random_model("llama")
    model.set_attn_implementation("eager")
    customize(model, monkeypatch)
    expected = oracle_logits(model, IDS)
    with pytest.warns(wz.FallbackWarning, match="self_attn"):
        wz.torch.patch(model)
    assert_close(oracle_logits(model, IDS), expected)


def test_a_class_with_another_forward_is_kept(monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: (x @ layer.weight.T).tanh())
    with pytest.warns(wz.FallbackWarning, match="has had its class's forward replaced"):
        original, patched = both("llama")
    assert_close(oracle_logits(patched, IDS), oracle_logits(original, IDS))


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@torch.no_grad()
def test_attention_can_be_handed_back(family):
    original, patched = both(family)
    patched.set_attn_implementation("eager")
    ids = torch.tensor([IDS])
    expected, weights = (torch.cat(model(ids, output_attentions=True).attentions) for model in (original, patched))
    assert_close(weights.numpy(), expected.numpy())
    assert patched.generate(ids, max_new_tokens=4).tolist() == original.generate(ids, max_new_tokens=4).tolist()


def test_the_older_name_of_the_cache_is_followed():
    _, patched = both("llama")
    cache, table = transformers.DynamicCache(), torch.ones(1, 3, 16)
    with warnings.catch_warnings(action="ignore"):
        patched.model.layers[0].self_attn(torch.ones(1, 3, 64), (table, table), None, past_key_values=cache)
    assert cache.get_seq_length() == 3


@pytest.mark.parametrize("positions", [[[5]], [[*range(7), *range(5)]], [range(0, 24, 2), range(90, 102)]], ids=str)
@torch.no_grad()
def test_given_positions(positions):
    inputs = {"input_ids": torch.tensor([IDS[:12], IDS[12:24]]), "position_ids": torch.tensor(positions)}
    expected, logits = (model(**inputs, use_cache=positions == [[5]]).logits.numpy() for model in both("qwen2"))
    assert_close(logits, expected)


def test_a_tied_embedding_that_does_more_is_kept():
    class Doubled(torch.nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    original = random_model("llama")
    original.model.embed_tokens.__class__ = Doubled
    assert_close(oracle_logits(wz.torch.patch(copy.deepcopy(original)), IDS), oracle_logits(original, IDS))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_tying_and_resizing_leave_the_model_as_it_was(family):
    original, patched = both(family)
    patched.tie_weights()
    with pytest.raises(ValueError, match=r"before wootz\.torch\.patch"):
        patched.resize_token_embeddings(8)
    assert_close(oracle_logits(patched, IDS), oracle_logits(original, IDS))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_what_cannot_work_is_refused(tmp_path):
    original, patched = both("llama", quantize="q4_0")
    ids = torch.tensor([IDS[:4]])
    for misuse, error, text in [
        (lambda: patched.save_pretrained(tmp_path), ValueError, "is quantized to q8_0, which a state dict cannot hold"),
        (lambda: patched.load_state_dict(original.state_dict()), ValueError, "before wootz.torch.patch"),
        (lambda: patched(inputs_embeds=torch.ones(1, 4, 64, requires_grad=True)), ValueError, "requires grad"),
        (lambda: patched(ids, attention_mask=torch.ones(1, 1, 4, 4).long()), ValueError, "needs to be boolean"),
        (lambda: torch.ones(64) @ patched.lm_head.weight, ValueError, "weight is packed"),
        (lambda: patched.lm_head.weight.data, AttributeError, "weight is packed"),
        (lambda: setattr(patched.lm_head, "weight", original.lm_head.weight), ValueError, "before wootz.torch.patch"),
        (lambda: torch.jit.trace(lambda x: patched(x).logits, ids), ValueError, "cannot follow a patched model"),
        (lambda: patched.train()(ids), ValueError, "inference only"),
        (lambda: wz.torch.patch(patched), ValueError, "patched already"),
        (lambda: wz.torch.patch(torch.nn.Linear(2, 2)), TypeError, "needs to be a transformers model"),
        (lambda: wz.torch.patch(original, quantize="q3"), ValueError, "format needs to be"),
        (lambda: wz.torch.patch(copy.deepcopy(original).double()), TypeError, "got torch.float64"),
        (lambda: wz.torch.patch(transformers.PreTrainedModel(original.config)), ValueError, "nothing in .* replaced"),
    ]:
        with pytest.raises(error, match=text):
            misuse()
    assert not list(tmp_path.glob("*.safetensors"))
    assert type(original.lm_head) is torch.nn.Linear


@torch.no_grad()
def test_a_mask_that_adds_to_the_scores():
    inputs = {"input_ids": torch.tensor([IDS[:4]]), "attention_mask": torch.linspace(-3, 3, 16).view(1, 1, 4, 4)}
    expected, logits = (model(**inputs).logits.numpy() for model in both("llama"))
    assert_close(logits, expected)


def test_layers_that_are_not_causal_follow_their_causal_mask():
    original = random_model("gemma2", use_bidirectional_attention=True)
    assert_close(oracle_logits(wz.torch.patch(copy.deepcopy(original)), IDS[:8]), oracle_logits(original, IDS[:8]))


def test_a_graph_never_gets_another_models_weights():
    original, patched = both("llama")
    numbers = {patched.lm_head.number}
    graph = torch.export.export(patched.lm_head, (torch.ones(1, 64),)).module()
    assert_close(graph(torch.ones(1, 64)).numpy(), original.lm_head(torch.ones(1, 64)).detach().numpy())
    head = copy.deepcopy(patched.lm_head)
    for _ in range(20):  # each takes the address of an earlier one
        head = copy.deepcopy(head)
        numbers.add(head.number)
    assert len(numbers) == 21
    del patched
    gc.collect()
    with pytest.raises(ValueError, match="needs the patched model"):
        graph(torch.ones(1, 64))


def test_a_patched_model_compiles_whole():
    original, patched = both("gemma2")
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(compiled(torch.tensor([IDS]), use_cache=False).logits[0].numpy(), oracle_logits(original, IDS))
