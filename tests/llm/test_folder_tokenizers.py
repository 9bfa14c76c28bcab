"""Tokenizers and chat templates from folders, against transformers on the same files."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from llm.samples import AWKWARD, TEMPLATE, TEXTS, TINY, edit_json, generated_texts, tiny_tokenizer
from tokenizers import AddedToken, models, normalizers, trainers

from wootz.llm.formats.files import Folder, Repository
from wootz.llm.loading.checkpoint import open_checkpoint
from wootz.llm.text import from_folder

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Café 1234?\n"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Why?"},
]


@pytest.fixture
def files(tmp_path):
    tiny_tokenizer().save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    return tmp_path


def read(folder, **settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    return from_folder.read(Folder(folder), 1000)


def their_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def assert_as_transformers(ours, theirs, *tokens):
    @settings(max_examples=40)
    @given(generated_texts(*tokens))
    def compare(text):
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids)

    assert ours.encode(text := "hi".join(["", *tokens, ""])) == theirs.encode(text)
    compare()


def in_parts(message):
    halves = message["content"][:3], message["content"][3:]
    return message | {"content": [{"type": "text", "text": half} for half in halves]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_published_tokenizer(name):
    ours, theirs = from_folder.read(Repository(name), 2**20), transformers.AutoTokenizer.from_pretrained(name)
    for text in [*AWKWARD, *TEXTS.values(), f"<think> it 's so , {theirs.eos_token} <|start_of_role|>"]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))
    assert ours.encode(CHAT) == ours.encode(list(map(in_parts, CHAT))) == their_ids(theirs, CHAT)
    assert ours.eos_ids == {theirs.eos_token_id}
    assert_as_transformers(ours, theirs, "<think>", theirs.eos_token)


def test_the_config_declares_tokens_and_their_flags(files):
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": True}
    declared = {
        "401": flags | {"content": "<|end|>", "rstrip": True},
        "400": flags | {"content": "<think>", "special": False},
        "2": flags | {"content": "</s>", "rstrip": True},
    }
    ours = read(
        files,
        added_tokens_decoder=declared,
        eos_token="<|end|>",
        extra_special_tokens={"turn_token": "<pad>"},
        chat_template="{{ turn_token }}" + TEMPLATE,
    )
    theirs = transformers.AutoTokenizer.from_pretrained(files)
    assert ours.encode(text := "<think><|end|>\n</s> ") == theirs.encode(text) == [400, 401, 2]
    assert ours.encode(CHAT) == their_ids(theirs, CHAT)
    assert ours.eos_ids == {401}


@pytest.mark.parametrize(
    "declarations",
    [
        {"tokenizer_config": {"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<c>"}},
        {"tokenizer_config": {"extra_special_tokens": ["<a>", " the"], "turn_token": "<c>", "unk_token": "<b>"}},
        {"tokenizer_config": {"eos_token": {"__type": "AddedToken", "content": "<a>", "rstrip": True}}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"special_tokens_map": {"eos_token": {"content": "<b>", "lstrip": True}, "additional_special_tokens": ["<a>"]}},
        {"added_tokens": {"<b>": 401, "<a>": 400}, "special_tokens_map": {"eos_token": "<b>"}},
        {"added_tokens": {"<a>": 400}, "tokenizer_config": {"added_tokens_decoder": {"400": {"content": "<b>"}}}},
    ],
    ids=str,
)
def test_tokens_in_the_files_beside_the_tokenizer(declarations, files):
    for name, values in declarations.items():
        if name != "tokenizer_config":
            (files / f"{name}.json").write_text(json.dumps(values))
    ours = read(files, **declarations.get("tokenizer_config", {}))
    theirs = transformers.AutoTokenizer.from_pretrained(files)
    assert_as_transformers(ours, theirs, "<a>", "<b>", "<c>", "</s>", " <b>", "<a> ")
    assert (ours.encode(CHAT), ours.eos_ids) == (their_ids(theirs, CHAT), {theirs.eos_token_id})


def test_a_special_token_that_the_model_has_no_row_for_is_spelled_out(files):
    edit_json(files / "tokenizer_config.json", pad_token="[PAD]")
    assert from_folder.read(Folder(files), 400).encode("[PAD]") == tiny_tokenizer().encode("[PAD]").ids


def save_llama2_tokenizer(folder, normalized=False):
    codec = tokenizers.Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
    codec.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    special = ["<unk>", "<s>", "</s>"]
    first = special + [f"<0x{byte:02X}>" for byte in range(256)]
    codec.train_from_iterator(
        TEXTS.values(), trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    )
    codec = tokenizers.Tokenizer.from_str(json.dumps(json.loads(codec.to_str()) | {"added_tokens": []}))
    codec.add_tokens([AddedToken(token, special=True, normalized=normalized) for token in special])
    codec.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("config", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_where_a_llama_tokenizer_puts_spaces(config, normalized, files):
    save_llama2_tokenizer(files, normalized)
    ours = read(files, tokenizer_class="LlamaTokenizer", **config)
    assert_as_transformers(ours, transformers.AutoTokenizer.from_pretrained(files), "</s>", "<s> ")


def test_a_llama_tokens_bytes_keep_its_space_and_part_of_a_character(files):
    save_llama2_tokenizer(files, False)
    ours, text = read(files, tokenizer_class="LlamaTokenizer"), "the 東京 of the 🚀"
    assert b"".join(map(ours.token_bytes, ours.encode(text))).decode() == f" {text}"


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3", "granite"])
def test_the_family_decides_whether_the_class_counts(model_type, files):
    save_llama2_tokenizer(files)
    edit_json(files / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=False)
    config = transformers.AutoConfig.for_model(model_type, **TINY, pad_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(files)
    theirs = transformers.AutoTokenizer.from_pretrained(files)
    assert open_checkpoint(files).tokenizer.encode("hi</s>hi") == theirs.encode("hi</s>hi")


@pytest.mark.parametrize(
    ("token", "ids"), [("<s>", {1}), ({"content": "<pad>"}, {0}), ("<absent>", {400}), (..., set())]
)
def test_the_eos_token_is_an_end_of_text(token, ids, files):
    assert read(files, eos_token=token).eos_ids == ids


@pytest.mark.parametrize("declared", [[], {"x": {"content": "a"}}, {"1": "a"}, {"1": {"content": "a", "special": 3}}])
def test_damaged_declarations_name_the_file(declared, files):
    with pytest.raises(ValueError, match=r"tokenizer_config\.json: added_tokens_decoder needs"):
        read(files, added_tokens_decoder=declared)


@pytest.mark.parametrize("index", [None, "400"])
def test_an_added_token_needs_its_id(index, files):
    (files / "added_tokens.json").write_text(json.dumps({"<a>": index, "<b>": 401}))
    with pytest.raises(ValueError, match=r"added_tokens\.json: <a> needs to be an integer"):
        read(files)


def test_a_processors_template_serves_a_tokenizer_without_one(files):
    def text(**settings):
        ours = read(files, **settings)
        return ours.decode(ours.encode(CHAT[-1:]))

    (files / "chat_template.json").write_text(json.dumps({"chat_template": f"processor{TEMPLATE}"}))
    assert text() == "<s>user: Why?</s><s>assistant:"
    assert text(chat_template=...) == "processor<s>user: Why?</s><s>assistant:"
    (files / "chat_template.json").write_text('{"chat_template": "{% if %}"}')
    with pytest.raises(ValueError, match=r"chat_template\.json: the model's chat template failed"):
        text()
    (files / "chat_template.jinja").write_text("own file")
    assert text() == "own file"


def each_message(body):
    return "{% for message in messages %}{% set content = message.content %}[" + body + "]{% endfor %}"


EACH_PART = "{% for part in content %}{{ part.text | trim }};{% endfor %}"


def test_a_template_that_reads_parts_gets_them(files):
    template = each_message("{% if content is string %}{{ content }}{% else %}" + EACH_PART + "{% endif %}")
    ours, messages = read(files, chat_template=template), [CHAT[0], *map(in_parts, CHAT[1:])]
    assert ours.encode(messages) == their_ids(transformers.AutoTokenizer.from_pretrained(files), messages)
    assert ours.decode(ours.encode(messages)) == "[Be brief.][Ca;fé 1234?;][Yes;.;][Why;?;]"


@pytest.mark.parametrize(
    "body",
    [
        "{{ content }}",
        "{{ content | trim }}",
        "{{ content | tojson }}",
        "{{ '>' + content }}",
        "{{ content.strip() }}",
        "{{ content if content is string }}",
        "{{ content if content is string else content[0].text }}",
    ],
)
def test_a_template_that_would_print_drop_or_fail_on_parts_gets_their_text(body, files):
    ours = read(files, chat_template=each_message(body))
    assert ours.encode(list(map(in_parts, CHAT))) == ours.encode(CHAT)
    assert ours.encode([{"role": "user", "content": []}]) == ours.encode([{"role": "user", "content": ""}])


def test_a_template_may_read_the_parts_of_some_roles_only(files):
    template = each_message("{% if message.role == 'user' %}" + EACH_PART + "{% else %}{{ content }}{% endif %}")
    ours = read(files, chat_template=template)
    assert ours.decode(ours.encode(list(map(in_parts, CHAT)))) == "[Be brief.][Ca;fé 1234?;][Yes.][Why;?;]"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"content": [{"type": "text", "text": "See"}, {"type": "image", "url": "a.png"}]}, "of type 'image'"),
        ({"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, "of type 'image_url'"),
        ({"content": [{"type": "video"}]}, "of type 'video'"),
        ({"content": [{"type": "input_audio"}]}, "of type 'input_audio'"),
        ({"content": [{"image": "a.png"}]}, "got {'image': 'a.png'}"),
        ({"content": ["See"]}, "got 'See'"),
        ({"content": [{"type": "text", "text": None}]}, "'text': None"),
        ({"content": "See", "images": ["a.png"]}, "with 'images'"),
    ],
)
def test_a_part_that_is_not_text_is_named(message, cause, files):
    with pytest.raises(ValueError, match=f"^prompt needs to hold only text, .*{cause}"):
        read(files).encode([{"role": "user", **message}])


@pytest.mark.parametrize("placeholder", ["<start_of_image>", "<|image_pad|>", "[IMG]", "<|image|>"])
def test_an_images_placeholder_is_refused_where_it_is_a_special_token(placeholder, files):
    text = f"What is {placeholder}?"
    assert read(files).encode(text) == tiny_tokenizer().encode(text).ids
    codec = tokenizers.Tokenizer.from_file(str(files / "tokenizer.json"))
    codec.add_special_tokens([placeholder])
    codec.save(str(files / "tokenizer.json"))
    for prompt in (text, [{"role": "user", "content": text}]):
        with pytest.raises(ValueError, match="only text") as refusal:
            read(files).encode(prompt)
        assert str(refusal.value) == f"prompt needs to hold only text, got {placeholder}, which stands for an image"
