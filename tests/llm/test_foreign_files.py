"""Files from elsewhere: ordinary variations load the same, and nothing in them gets to run or to reach outside."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
from llm.samples import TEMPLATE, edit_json, random_ids, random_llama, save
from safetensors.numpy import load_file, save_file
from stacks.families import CONFIGS, random_model

import wootz as wz
from wootz.bench import gguf_files
from wootz.llm.loading.checkpoint import open_checkpoint
from wootz.llm.text import chat

CHAT = [{"role": "user", "content": "Café?"}]
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def assert_same(source, model):
    loaded = wz.llm.load(source, kv_dtype="float32")
    assert (loaded.encode(CHAT), loaded.eos_ids) == (model.encode(CHAT), model.eos_ids)
    np.testing.assert_array_equal(loaded.logits(random_ids(9)), model.logits(random_ids(9)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_crlf(encoding, folder, model):
    edit_json(folder / "tokenizer_config.json", chat_template=...)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("%}", "%}\n"), encoding, newline="\r\n")
    assert_same(folder, model)


def test_links_in_a_read_only_folder_with_an_awkward_name(llama_folder, model, tmp_path):
    (folder := tmp_path / "mes modèles [東京] 100%").mkdir()
    for file in llama_folder.iterdir():
        (folder / file.name).symlink_to(os.path.relpath(file, folder))
    gguf_files.write(open_checkpoint(llama_folder), folder / "le modèle", "F32")
    (tmp_path / "link").symlink_to(folder)
    folder.chmod(0o555)
    before = folder.stat().st_mtime_ns  # permissions do not stop root
    for source in (folder, f"{tmp_path}/link/"):
        assert_same(source, model)
    assert wz.llm.load(tmp_path / "link/le modèle").encode(CHAT) == model.encode(CHAT)
    assert folder.stat().st_mtime_ns == before


@pytest.mark.parametrize("family", CONFIGS)
def test_a_null_is_an_absent_key(family, tmp_path):
    def outcome(value):
        path.write_text(json.dumps(stated))
        edit_json(path, **{key: value})
        try:
            return open_checkpoint(tmp_path).architecture
        except ValueError as error:
            return str(error)

    path = save(random_model(family), tmp_path) / "config.json"
    stated = json.loads(path.read_bytes()) | {"rope_parameters": None, "layer_types": None}
    turned_off = {"sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "num_key_value_heads"}
    for key in {*stated, "rope_theta", "rope_scaling", "quantization_config"} - turned_off:
        assert outcome(None) == outcome(...), key


@pytest.mark.parametrize("file", FILES)
def test_what_stands_in_for_a_file_is_named(file, folder):
    def assert_refused(error, cause):
        with pytest.raises(error, match=f"{file}: {cause}"):
            wz.llm.load(folder)
        (folder / file).unlink()

    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert_refused(ValueError, "is a Git LFS pointer")
    (folder / file).symlink_to("../blobs/gone")
    assert_refused(FileNotFoundError, "is a link to a file that does not exist")
    os.mkfifo(folder / file)
    assert_refused(ValueError, "is not a regular file")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.gguf")
    with pytest.raises(ValueError, match=r"model\.gguf: is not a regular file"):
        wz.llm.load(tmp_path / "model.gguf")


def test_a_tokenizer_with_too_many_tokens_fails_only_on_those(tmp_path):
    model = wz.llm.load(save(random_llama(vocab_size=260), tmp_path))
    assert model.decode(model.encode("7")) == "7"
    with pytest.raises(ValueError, match=r"tokenizer\.json: gives token id \d+, but the model has only 260 tokens"):
        model.generate("and the other")


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_and_a_models_own_code_never_run(folder, model):
    sprung = folder / "sprung"
    (folder / "own.py").write_text(f"import os\nos.mkdir({str(sprung)!r})\n")
    for file in ("config.json", "tokenizer_config.json"):
        edit_json(folder / file, auto_map=dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Model"))
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung)))
    assert_same(folder, model)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="pickled weights are never read"):
        wz.llm.load(folder)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin: is not a GGUF file"):
        wz.llm.load(folder / "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "pytorch_model.bin"}}')
    with pytest.raises(ValueError, match=r"pytorch_model\.bin: is not a valid safetensors file"):
        wz.llm.load(folder)
    assert not sprung.exists()


@pytest.mark.parametrize("shard", ["../outside", "{}/outside", "..\\outside", "C:outside", "./../outside", "..", "a\0"])
def test_an_index_cannot_point_outside(shard, folder):
    shutil.move(folder / "model.safetensors", folder.parent / "outside")
    index = {"weight_map": {"lm_head.weight": shard.format(folder.parent)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"index\.json: weight_map needs names of files in the same folder"):
        wz.llm.load(folder)


@pytest.mark.parametrize("stale", ["a", "z"])
def test_the_index_decides_between_two_copies_of_a_tensor(stale, folder, model):
    tensors = load_file((folder / "model.safetensors").rename(folder / "m"))
    save_file({"lm_head.weight": tensors["lm_head.weight"], "model.norm.weight": np.zeros(64, "f")}, folder / stale)
    index = {"weight_map": dict.fromkeys(tensors, "m") | {"lm_head.weight": stale}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same(folder, model)


def chat_text(template, folder, messages=CHAT):
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = open_checkpoint(folder).tokenizer
    return tokenizer.decode(tokenizer.encode(messages))


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception.__globals__.keys() }}",
        "{{ strftime_now.__self__.sleep(0) }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ (messages | attr('__class__')).mro() }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{{ ('{0.__class__.__mro__}' | attr('format'))(messages) }}",
        "{{ (messages | map('string')).gi_frame.f_globals }}",
        "{{ messages.clear() }}",
        "{% include 'config.json' %}",
    ],
)
def test_a_template_cannot_reach_python(template, folder):
    with pytest.raises(ValueError, match=r"chat_template\.jinja: .*(unsafe|no loader)"):
        chat_text(template, folder)


DOUBLING = "{% set all = namespace(text='ab') %}{% for _ in range(26) %}{% set all.text = TWICE %}{% endfor %}"
NESTED = (
    "{% set all = namespace(a=[], b=[]) %}{% for _ in range(40) %}"
    "{% set all.a = [all.a, all.a] %}{% set all.b = [all.b, all.b] %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% set n = range(99999) %}{% for a in n %}{% for b in n if 0 %}{% endfor %}{% endfor %}", "ran for more"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "ran for more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for _ in range(99999) %}" + "x" * 999 + "{% endfor %}", "MiB of memory"),
        ("{% for _ in range(9999) %}" + "x" * 999 + "{% endfor %}", "text longer"),
        ("{% set x %}{% for _ in range(99999) %}" + "x" * 999 + "{% endfor %}{% endset %}", "MiB of memory"),
        ("{{ 'x' * 10**12 }}", "MiB of memory"),
        ("{{ 9 ** (9 ** 9) }}", "ran for more"),
        ("{{ lipsum(10**9) }}", "ran for more"),
        (NESTED + "{{ all.a == all.b }}", "ran for more"),
        ("{{ 'x'.ljust(1500000000) | length }}", "MiB of memory"),
        ("{{ 'x' | center(1500000000) | length }}", "MiB of memory"),
        ("{{ '%1500000000s' % 'x' }}", "MiB of memory"),
        ("{{ range(15000) | join('x' * 100000) | length }}", "MiB of memory"),
        (DOUBLING.replace("TWICE", "all.text + all.text"), "MiB of memory"),
        (DOUBLING.replace("TWICE", "all.text ~ all.text"), "MiB of memory"),
        (DOUBLING.replace("TWICE", "[all.text, all.text] | join"), "MiB of memory"),
    ],
    ids=lambda value: value[:30],
)
def test_a_runaway_template_is_stopped(template, cause, folder, monkeypatch):
    if cause == "ran for more":
        monkeypatch.setattr(chat, "MAX_SECONDS", 0.05)
    with pytest.raises(ValueError, match=rf"chat_template\.jinja: .*{cause}"):
        chat_text(template, folder)


def test_the_budget_grows_with_the_conversation():
    messages = [{"role": "user", "content": "word " * 200}] * 3000
    assert (
        chat.render("{% for message in messages %}{{ message.content }}{% endfor %}", messages, {}) == "word " * 600_000
    )


def test_the_budget_changes_no_result(folder):
    template = (
        "{% set first, rest = messages[0], messages[1:] %}{% for key, text in first.items() if text %}"
        "{%- generation %}{{ loop.index * 2 ** 3 }}/{{ loop.length }}{{ '.' * 2 + text | trim }}{% endgeneration -%} "
        "{% endfor %}{% for _ in absent %}{% else %}!{% endfor %}{{ absent | default(rest | length) }}"
    )
    assert chat_text(template, folder) == "8/2..user16/2..Café?!0"
