"""A tokenizer as transformers saves it: tokenizer.json, and beside it the special tokens and the chat template."""

import contextlib
import hashlib
import os

import tokenizers

from wootz.core import cache
from wootz.llm.errors import naming
from wootz.llm.formats.files import Files, read_text
from wootz.llm.formats.settings import Settings
from wootz.llm.text import sandbox
from wootz.llm.text.tokenizer import Origin, Tokenizer, codec_errors

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TRIAL_SECONDS = 60.0  # the largest published tokenizers take a few


def read(files: Files, vocab_size: int) -> Tokenizer | str:
    """Gives the folder's tokenizer, or else the reason why it has none."""
    if (path := files.optional("tokenizer.json")) is None:
        return f"{files.name}: has no file tokenizer.json"
    with naming(path):
        codec = _codec(read_text(path))
    with naming(config := files.optional("tokenizer_config.json")):
        settings = Settings.from_json(config)
        template, special = _chat_template(settings), _special_tokens(settings)
        _add_declared_tokens(codec, settings)
        eos = codec.token_to_id(special["eos_token"]) if "eos_token" in special else None
    # A template in its own file comes first, but if the config has one, the hub is not asked for it.
    # A processor's template, in chat_template.json, serves a tokenizer that has none.
    home = files.optional("chat_template.jinja", "tokenizer_config.json" if template else "chat_template.json")
    if home and home != config:
        with naming(home):
            template = read_text(home) if home.suffix == ".jinja" else _chat_template(Settings.from_json(home))
    origin = Origin(f"{path}", f"{home or config or files.name}", vocab_size)
    return Tokenizer(codec, template, special, origin, frozenset() if eos is None else frozenset([eos]))


def _codec(text: str) -> tokenizers.Tokenizer:
    with codec_errors("is not a valid tokenizer"):
        _try_in_sandbox(text)
        return tokenizers.Tokenizer.from_str(text)


def _try_in_sandbox(text: str) -> None:
    """A damaged file can make Rust panic, which prints on stderr: in several lines, with the file's text unescaped.

    The trial takes as long as the parse, so an empty file in the cache remembers that a tokenizer has passed.
    """
    digest = hashlib.sha256(f"{tokenizers.__version__} {text}".encode(errors="surrogatepass")).hexdigest()
    passed = cache.folder() / "tokenizers" / digest[:32]
    with contextlib.suppress(OSError):  # a model can do without the cache, and without the trial
        if not os.path.exists(passed):
            sandbox.run("try_tokenizer", {"text": text}, seconds=_TRIAL_SECONDS)
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()


def _chat_template(settings: Settings) -> str:
    if isinstance(named := settings.any("chat_template", ""), list):
        default = [entry for entry in named if isinstance(entry, dict) and entry.get("name") == "default"]
        return Settings(default[0]).get("template", str) if default else ""
    return settings.get("chat_template", str, "")


def _special_tokens(settings: Settings) -> dict[str, str]:
    special = {}
    extra = settings.values.get("extra_special_tokens")  # a list of tokens without roles, or an object with them
    for key, value in (settings.values | (extra if isinstance(extra, dict) else {})).items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            special[key] = text
        elif key in ("bos_token", "eos_token"):  # a template would leave it out without a word
            raise ValueError(f"{key} needs to be a string, or an object with one as its content, got {value!r:.60}")
    return special


def _add_declared_tokens(codec: tokenizers.Tokenizer, settings: Settings) -> None:
    """As in transformers, the config may declare tokens that tokenizer.json lacks, or give them other flags."""
    declared = settings.get("added_tokens_decoder", dict, {})
    with codec_errors("added_tokens_decoder needs an object with a content for each token id"):
        tokens = [
            tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})
            for entry in (declared[index] for index in sorted(declared, key=int))
        ]
        codec.add_tokens(tokens)
