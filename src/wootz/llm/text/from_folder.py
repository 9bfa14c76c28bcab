"""A tokenizer as transformers saves it: tokenizer.json, and beside it the special tokens and the chat template."""

import contextlib
import hashlib
import os

import tokenizers

from wootz.core import cache
from wootz.llm.errors import naming
from wootz.llm.formats.files import Files, Repository, read_text
from wootz.llm.formats.settings import Settings
from wootz.llm.text import declared, sandbox
from wootz.llm.text.tokenizer import Origin, Tokenizer, codec_errors

_TRIAL_SECONDS = 60.0  # the largest published tokenizers take a few


def read(files: Files, vocab_size: int, follows_class: bool = True) -> Tokenizer | str:
    """Gives the folder's tokenizer, or else the reason why it has none."""
    if (path := files.optional("tokenizer.json")) is None:
        return f"{files.name}: has no file tokenizer.json"
    with naming(path):
        codec = _codec(read_text(path))
    with naming(config := files.optional("tokenizer_config.json")):
        settings = Settings.from_json(config)
        template, tool_template = _chat_template(settings), _chat_template(settings, "tool_use")
        if follows_class:
            declared.follow_class(codec, settings)
    special = declared.add_tokens(codec, files, settings, vocab_size)
    eos = codec.token_to_id(special["eos_token"]) if "eos_token" in special else None
    # A template in its own file comes first, but if the config has one, the hub is not asked for it.
    # A processor's template, in chat_template.json, serves a tokenizer that has none.
    home = files.optional("chat_template.jinja", "tokenizer_config.json" if template else "chat_template.json")
    if home and home != config:
        with naming(home):
            template = read_text(home) if home.suffix == ".jinja" else _chat_template(Settings.from_json(home))
        tool_template = _tool_template(files, template)
    origin = Origin(f"{path}", f"{home or config or files.name}", vocab_size)
    eos_ids = frozenset() if eos is None else frozenset([eos])
    return Tokenizer(codec, template, special, origin, eos_ids, tool_template=tool_template)


def _tool_template(files: Files, template: str) -> str:
    """Few models have this file, and no cache knows that, so the hub is not asked if `template` takes tools itself."""
    if isinstance(files, Repository) and "tools" in template:
        return ""
    with naming(path := files.optional("additional_chat_templates/tool_use.jinja")):
        return read_text(path) if path else ""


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


def _chat_template(settings: Settings, name: str = "default") -> str:
    if isinstance(named := settings.any("chat_template", ""), list):
        found = [entry for entry in named if isinstance(entry, dict) and entry.get("name") == name]
        return Settings(found[0]).get("template", str) if found else ""
    return settings.get("chat_template", str, "") if name == "default" else ""
