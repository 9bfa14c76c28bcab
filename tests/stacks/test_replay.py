"""A recorded decode step gives what the model's own code gives, whatever is done to the model and its cache."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from llm.families import IDS, random_model
from llm.samples import assert_close
from torch.nn.utils import prune
from transformers.cache_utils import DynamicLayer
from transformers.models.llama import modeling_llama as llama

import wootz as wz
from wootz.torch.replay import mirror, tape, watch
from wootz.torch.replay.stand_ins import NotReplayable

each_kind_of_cache = pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5"])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def prefill(model, tokens=9):
    return model(torch.tensor([IDS[:tokens]])).cache


def decode(model, cache, *tokens, **options):
    return [model(torch.tensor([[token]]), cache=cache, **options).logits for token in tokens]


def compare(name, program):
    """Runs a program that lists tensors on the model as it is, and patched. Returns the latter's decoder."""
    expected = program(random_model(name))
    for ours, theirs in zip(program(patched := wz.torch.patch(random_model(name))), expected, strict=True):
        assert_close(ours.numpy(), theirs.numpy())
    return patched.wootz_decoder


def tensors_of(cache):
    attending = [x for layer in cache.layers if hasattr(layer, "keys") for x in (layer.keys, layer.values)]
    recurrent = [layer for layer in cache.layers if hasattr(layer, "conv_states")]
    return attending + [x for layer in recurrent for x in (layer.conv_states[0], layer.recurrent_states[0])]


@each_kind_of_cache
def test_the_cache_stays_whole_past_windows_and_the_mirrors_room(name, monkeypatch):
    monkeypatch.setattr(mirror, "_LEAST_ROOM", 1)

    def program(model):
        cache = prefill(model, 30)
        logits = decode(model, cache, *IDS[30:])
        assert [int(layer.get_seq_length()) for layer in cache.layers] == [len(IDS)] * len(cache.layers)
        return [*logits, model(torch.tensor([IDS[:3]]), cache=cache).logits, *tensors_of(cache)]

    assert compare(name, program).replays == 40


@each_kind_of_cache
def test_caches_that_take_turns_and_copies_stay_apart(name):
    def program(model):
        first, second = prefill(model), prefill(model, 14)
        logits = decode(model, first, 5) + decode(model, second, 6)
        third = copy.deepcopy(first)
        for token in (7, 8):
            logits += decode(model, third, token + 9) + decode(model, first, token) + decode(model, second, token)
        return logits + tensors_of(first) + tensors_of(third)

    assert compare(name, program).replays == 8


def test_keys_that_are_kept_never_change():
    def program(model):
        cache = prefill(model)
        logits, kept = decode(model, cache, 5, 6), tensors_of(cache)
        cache.crop(-2)
        logits += decode(model, cache, 7, 8)
        del cache
        return logits + decode(model, prefill(model, 4), 9) + kept

    assert compare("llama", program).replays == 5


def test_an_edit_of_the_cache_counts():
    def program(model):
        cache = prefill(model)
        logits = decode(model, cache, 5)
        cache.layers[0].values[:, :, 2] = 3
        logits += decode(model, cache, 6)
        cache.layers[1].keys = -cache.layers[1].keys
        return logits + decode(model, cache, 7)

    assert compare("llama", program).replays == 3


def _negating(update):
    return lambda keys, values, *others, **options: update(keys, -values, *others, **options)


EDITS = {
    "shared keys": lambda cache: cache.layers[1].keys.share_memory_(),
    "a shared state": lambda cache: cache.layers[0].recurrent_states[0].share_memory_(),
    "data": lambda cache: setattr(cache.layers[1].values, "data", -cache.layers[1].values),
    "its update": lambda cache: setattr(cache, "update", _negating(cache.update)),
    "a layer's update": lambda cache: setattr(cache.layers[1], "update", _negating(cache.layers[1].update)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_change_to_the_cache_that_keeps_its_tensors_counts(edit):
    def program(model):
        cache = prefill(model)
        logits = decode(model, cache, 5)
        edit(cache)
        return logits + decode(model, cache, 6, 7) + tensors_of(cache)

    assert compare("qwen3_5", program).replays


def test_a_cache_of_another_kind_is_left_to_the_model():
    model, cache = wz.torch.patch(random_model("llama")), object()
    with pytest.raises(AttributeError):
        decode(model, cache, 5, attention_mask=torch.ones(1, 1))
    assert model.wootz_decoder.obstacle == "its cache is not a plain DynamicCache"


def test_the_next_sequence_takes_the_recording_over_and_holds_nothing_of_the_last(monkeypatch):
    model = wz.torch.patch(random_model("llama"))
    decode(model, prefill(model, 30), 5)
    gc.collect()
    monkeypatch.setattr(tape, "record", lambda *_: pytest.fail("it records again"))
    decode(model, cache := prefill(model, 2), 5)
    keys = cache.layers[0].keys
    assert not keys.as_strided((1, 2, 28, 16), keys.stride(), 3 * keys.stride(2)).any()


def _steer(model):
    return model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: -out)


CHANGES = {
    "a hook": _steer,
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a layer": lambda model: setattr(model.model.layers[0], "mlp", model.model.layers[1].mlp),
    "values": lambda model: model.model.norm.weight.mul_(2),
    "data": lambda model: setattr(model.model.norm.weight, "data", torch.ones(64)),
    "a bias": lambda model: setattr(model.model.layers[0].mlp.up_proj, "bias", None),
    "a forward": lambda model: setattr(model.model.norm, "forward", torch.tanh),
    "attention": lambda model: model.set_attn_implementation("sdpa"),
    "an activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU().eval()),
    "its forward": lambda model: setattr(model.model.layers[0].mlp.act_fn, "forward", torch.relu),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("version", [watch._version, watch._contents], ids=["torch's versions", "ours"])
def test_a_change_between_two_steps_counts(change, version, monkeypatch):
    monkeypatch.setattr(watch, "_version", version)
    assert compare("llama", changing(change)).replays


def changing(change):
    def program(model):
        cache = prefill(model, 4)
        logits = decode(model, cache, 5)
        change(model)
        return logits + decode(model, cache, 6, 7)

    return program


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixtral", lambda model: setattr(model.layers[0].mlp.experts, "act_fn", torch.nn.ReLU().eval())),
        ("qwen3", lambda model: setattr(model.embed_tokens, "max_norm", 0.1)),
        ("gemma4 small", lambda model: prune.l1_unstructured(model.norm, "weight", 0.5)),
        ("gemma3_text", lambda model: model.config.layer_types.reverse()),
    ],
)
def test_a_change_to_other_families_counts(name, change):
    assert compare(name, changing(lambda model: change(model.model))).replays


@pytest.mark.parametrize("counter", [None, lambda _: 1, len], ids=["none", "stuck", "blind to a new value"])
def test_torchs_versions_are_used_only_if_they_work(counter, monkeypatch):
    monkeypatch.setattr(torch._C._dynamo.guards, "dict_version", counter)
    assert watch._versioning() is watch._contents


@pytest.mark.parametrize(
    ("owner", "name", "code"),
    [
        (llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
        (llama, "rotate_half", torch.neg),
        (llama.LlamaMLP, "forward", lambda _, x: x),
        (DynamicLayer, "update", lambda layer, k, v, *_, update=DynamicLayer.update, **__: update(layer, k, -v)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_code_put_into_transformers_counts_from_the_next_sequence(owner, name, code):
    def program(model):
        logits = decode(model, prefill(model), 5)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(owner, name, code)
            logits += decode(model, prefill(model), 5)
        return logits + decode(model, prefill(model), 5)

    assert compare("llama", program).replays >= 2


@pytest.mark.filterwarnings("ignore::wootz.FallbackWarning")
def test_a_forward_from_a_notebook_whose_tensors_change(monkeypatch):
    notebook = {"__name__": "__main__"}
    monkeypatch.setattr(llama.LlamaMLP, "forward", eval("lambda _, x: x * scale", notebook))

    def program(model):
        notebook["scale"] = torch.ones(64)
        cache, logits = prefill(model), []
        for scale in (2, 3):
            notebook["scale"] = torch.full((64,), scale)
            logits += decode(model, cache, 5)
        return logits

    compare("llama", program)


def test_a_compiled_layer_is_not_recorded():
    model = wz.torch.patch(random_model("llama"))
    cache, norm = prefill(model), model.model.norm
    norm._compiled_call_impl = norm._call_impl  # as `norm.compile()` sets it, whose kernels no tape would see
    decode(model, cache, 5)
    assert model.wootz_decoder.obstacle == "model.norm runs code that is not transformers'"


def test_it_says_why_a_step_ran_eagerly_and_replays_again_afterwards():
    model = wz.torch.patch(random_model("llama"))
    cache, decoder = prefill(model), model.wootz_decoder
    with _steer(model):
        decode(model, cache, 5)
    assert (decoder.replays, decoder.obstacle) == (0, "model.layers.1.mlp has a hook")
    outputs = model(torch.tensor([[5]]), cache=cache, output_hidden_states=True)
    assert (len(outputs.hidden_states), decoder.obstacle) == (3, "it is called with output_hidden_states")
    decode(model, cache, 6)
    assert (decoder.replays, decoder.obstacle) == (1, None)


def test_an_id_out_of_range_raises_and_leaves_the_cache():
    def program(model):
        cache = prefill(model)
        logits = decode(model, cache, 5)
        with pytest.raises((ValueError, IndexError), match=r"ids|index"):
            decode(model, cache, 400)
        return logits + decode(model, cache, 6)

    assert compare("llama", program).replays == 2


@pytest.mark.parametrize("name", ["llama", "phi3 with longrope"])
def test_frequencies_that_follow_the_position(name):
    dynamic = {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
    original, patched = (random_model(name, **dynamic if name == "llama" else {}) for _ in range(2))
    wz.torch.patch(patched)
    expected, logits = (torch.cat(decode(x, prefill(x, 28), *IDS[:10])) for x in (original, patched))
    assert_close(logits.numpy(), expected.numpy())
    assert patched.wootz_decoder.replays >= 3


def test_embeddings_tuples_and_inference_mode():
    def program(model):
        cache, x = prefill(model), torch.linspace(-1, 1, 64).view(1, 1, 64)
        with torch.inference_mode():
            logits = [model(inputs_embeds=x * scale, cache=cache, return_dict=False)[0] for scale in (1, -2)]
        return [*logits, model(torch.tensor([IDS[:2]]), cache=cache).logits, *decode(model, cache, 5)]

    assert compare("qwen3_5", program).replays == 3


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5"])
def test_each_step_of_a_padded_beam_search(name):
    def program(model):
        ids, options = torch.tensor([IDS[:9], [0] * 3 + IDS[9:15]]), {"num_beams": 2, "do_sample": False}
        options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, attention_mask=ids != 0, **options).logits

    assert compare(name, program).replays == 3


def test_threads_share_a_model():
    def program(model):
        with ThreadPoolExecutor(3) as pool:
            run = torch.no_grad()(lambda tokens: torch.cat(decode(model, prefill(model, tokens), *IDS[:12])))
            return list(pool.map(run, (3, 4, 5)))

    assert compare("llama", program).replays


def test_it_can_be_turned_off():
    assert "forward" not in vars(wz.torch.patch(random_model("llama"), replay=False))


def test_a_tape_keeps_the_order_of_writes():
    x = torch.ones(2, 8)

    def function():
        early = torch.zeros(2, 8)
        early += x
        late = wz.mul(early, 3.0)
        early.neg_()
        return torch.cat([late.cumsum(1) * 2 + early, torch.sigmoid(late)])

    recorded, result = tape.record(function, [])
    for value in (2, -1):
        x.fill_(value)
        assert recorded.replay()
        torch.testing.assert_close(result, function())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1),
        lambda x: x[x > 0],
        lambda x: x.tolist(),
        lambda x: float(wz.silu(x).sum()),
        lambda x: torch.rand_like(x),
    ],
)
def test_what_a_tape_could_not_repeat_is_refused(function):
    x = torch.ones(8)
    with pytest.raises(NotReplayable):
        tape.record(lambda: function(x), [])
    assert x.tolist() == [1] * 8
