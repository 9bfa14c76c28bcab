"""A tokenizer as transformers saves it: tokenizer.json, and beside it the special tokens and the chat template."""

import contextlib
import os
import threading
from collections.abc import Iterator

import tokenizers

from wootz.llm.errors import naming
from wootz.llm.formats.files import Files, read_text
from wootz.llm.formats.settings import Settings
from wootz.llm.text.tokenizer import Origin, Tokenizer, codec_errors

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STDERR = 2
_stderr_lock = threading.Lock()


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
    with codec_errors("is not a valid tokenizer"), _no_stderr():
        codec = tokenizers.Tokenizer.from_str(text)
        codec.no_truncation()
        codec.no_padding()
        # Parts that do not fit together panic at their first use. Other errors may be this text's alone.
        with contextlib.suppress(Exception):
            codec.decode(codec.encode(" A trial, né 1\n").ids, skip_special_tokens=False)
    return codec


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    """Rust prints a panic there by itself: in several lines, and with the file's text unescaped."""
    with _stderr_lock, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a process may have no stderr
            stack.callback(os.close, saved := os.dup(_STDERR))
            stack.callback(os.dup2, saved, _STDERR)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), _STDERR)
        yield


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
