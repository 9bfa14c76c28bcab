"""What transformers adds to a tokenizer.json: the tokens that the files beside it declare, and its class's steps."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from wootz.llm.errors import naming
from wootz.llm.formats.files import Files
from wootz.llm.formats.settings import Settings
from wootz.llm.text.tokenizer import codec_errors

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]  # new ids go in this order
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def follow_class(codec: tokenizers.Tokenizer, config: Settings) -> None:
    """In transformers, a Llama tokenizer places its spaces as the config says, whatever tokenizer.json does."""
    is_llama = config.get("tokenizer_class", str, "").removesuffix("Fast") == "LlamaTokenizer"
    if not is_llama or isinstance(codec.decoder, decoders.ByteLevel):  # some byte-level ones name it by mistake
        return
    # Only a legacy one puts a space after each special token too.
    has_prefix = config.get("add_prefix_space", bool, True)
    scheme = "never" if not has_prefix else "always" if config.get("legacy", bool, False) else "first"
    steps: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    codec.normalizer = None
    codec.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    codec.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def add_tokens(codec: tokenizers.Tokenizer, files: Files, config: Settings, vocab_size: int) -> dict[str, str]:
    """Adds what tokenizer.json lacks, and gives the texts of "bos_token" and its like."""
    with naming(files.optional("tokenizer_config.json")):
        codec.encode_special_tokens = config.get("split_special_tokens", bool, False)
        _add_numbered(codec, config.get("added_tokens_decoder", dict, {}))
        named, others = _special_tokens(config)
    if "added_tokens_decoder" not in config:  # older releases wrote two more files instead
        with naming(path := files.optional("special_tokens_map.json")):
            more_named, more_others = _special_tokens(Settings.from_json(path))
        named, others = named | more_named, others + more_others
        with naming(path := files.optional("added_tokens.json")):
            _add_listed(codec, Settings.from_json(path), {token.content for token in (*named.values(), *others)})
    roles, added = [*(role for role in _ROLES if role in named), *named], _added_texts(codec)
    for token in [*(named[role] for role in roles), *others]:
        # A token that the model has no row for stays spelled out.
        has_row = codec.token_to_id(token.content) is not None or codec.get_vocab_size() < vocab_size
        if token.content not in added and has_row:
            codec.add_tokens([token])
    return {role: token.content for role, token in named.items()}


def _added_texts(codec: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in codec.get_added_tokens_decoder().values()}


def _token(entry: Mapping[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


def _add_numbered(codec: tokenizers.Tokenizer, entries: Mapping[str, Any]) -> None:
    """These may also give other flags to tokens that are there."""
    with codec_errors("added_tokens_decoder needs an object with a content for each token id"):
        codec.add_tokens([_token(entries[index]) for index in sorted(entries, key=int)])


def _add_listed(codec: tokenizers.Tokenizer, ids: Settings, special: set[str]) -> None:
    if ids.nulls:  # leaving one out would shift the ids of the others
        ids.needs(min(ids.nulls), "to be an integer", None)
    texts = sorted(ids.values.keys() - _added_texts(codec), key=lambda text: ids.get(text, int))
    codec.add_tokens([AddedToken(text, special=text in special, normalized=text not in special) for text in texts])


def _special_tokens(settings: Settings) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Gives those with a role, and the others."""

    def special(key: str, value: Any) -> AddedToken:
        with codec_errors(f"{key} needs to be a string, or an object with one as its content, got {value!r:.60}"):
            return _token((value if isinstance(value, dict) else {"content": value}) | {"special": True})

    extra = settings.values.get("extra_special_tokens")  # a list of tokens without roles, or an object with them
    named = {
        key: special(key, value)
        for key, value in (settings.values | (extra if isinstance(extra, dict) else {})).items()
        if key in _ROLES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    key = "extra_special_tokens" if extra and not isinstance(extra, dict) else "additional_special_tokens"
    return named, [special(f"each of {key}", value) for value in settings.get(key, list, [])]
