"""The pre-tokenizers of byte-level BPE, by the names that GGUF files give them."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitting(NamedTuple):
    """A splitting cuts text into the words that BPE works on. A file stores only a name for it."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says

    def pre_tokenizer(self) -> pre_tokenizers.Sequence:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_SUFFIX, _LEAD, _SIGNS = r"'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LINES, _SPACES = r"\s*[\r\n]+", r"\s+(?!\S)|\s+"
_WORDS = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+"
_MARKED_WORDS = rf"(?i:{_SUFFIX})|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = "|".join([_SUFFIX, r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES])
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _LINES, _SPACES])
_QWEN2 = "|".join([_WORDS, r"\p{N}", _SIGNS + r"[\r\n]*", _LINES, _SPACES])
_QWEN35 = "|".join([_MARKED_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _LINES, _SPACES])
_TEKKEN = "|".join([_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _LINES, _SPACES])
_GPT4O = "|".join([rf"(?:{_CASED_WORDS})(?i:{_SUFFIX})?", r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*", _LINES, _SPACES])

_NAMES = {
    Splitting((_GPT2,)): (
        "gpt-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en jina-v2-code jina-v2-de "
        "jina-v2-es mellum modern-bert mpt olmo phi-2 roberta-bpe trillion"
    ),
    Splitting((r"\p{N}", _GPT2)): "smollm codeshell command-r exaone mellum2 minerva-7b refact starcoder",
    Splitting((_LLAMA3,), whole_words=True, adds_bos=True): (
        "llama-bpe falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0"
    ),
    Splitting((_LLAMA3,), whole_words=True): "glm4 glm5",
    Splitting((_LLAMA3,)): "dbrx chatglm-bpe smaug-bpe",
    Splitting((_QWEN2,)): (
        "qwen2 bailingmoe bailingmoe2 deepseek-r1-qwen domyn-edge f2llmv2 grok-2 hunyuan kormo llada-moe megrez "
        "solar-open stablelm2"
    ),
    Splitting((_QWEN35,)): "qwen35",
    Splitting((_TEKKEN,), whole_words=True, adds_bos=True): "tekken pixtral",
    Splitting((_GPT4O,)): "gpt-4o kanana2 llama4 minimax-m2 talkie",
    Splitting((_GPT4O,), whole_words=True): "inkling2 granite-embed-multi-97m",
}
SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names.split()}
