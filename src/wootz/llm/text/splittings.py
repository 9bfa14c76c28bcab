"""The pre-tokenizers of byte-level BPE, by the names that GGUF files give them."""

import re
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


def _among(spans: str) -> str:
    """Gives the pattern for a run of the code points in these hexadecimal spans, but for white space."""
    points = re.sub(r"\w+", r"\\x{\g<0>}", spans).replace(" ", "")
    return rf"[{points}&&\S]+"


_SUFFIX, _LEAD, _SIGNS = r"'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
# llama.cpp knows the case of ASCII letters only: any other letter is of both.
_ANY_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_LINES, _SPACES = r"\s*[\r\n]+", r"\s+(?!\S)|\s+"
_WORDS = rf"{_ANY_SUFFIX}|{_LEAD}\p{{L}}+"
_MARKED_WORDS = rf"{_ANY_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = "|".join([_SUFFIX, r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES])
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _LINES, _SPACES])
_QWEN2 = "|".join([_WORDS, r"\p{N}", _SIGNS + r"[\r\n]*", _LINES, _SPACES])
_QWEN35 = "|".join([_MARKED_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _LINES, _SPACES])
_TEKKEN = "|".join([_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _LINES, _SPACES])
_GPT4O = "|".join([rf"(?:{_CASED_WORDS})(?:{_ANY_SUFFIX})?", r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*", _LINES, _SPACES])

# DeepSeek's first tokenizer lists the letters that had a case in its day.
_CASED_LETTERS = _among(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C 38E-3A1 "
    "3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 "
    "1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE "
    "1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 "
    "2126 2128 212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A "
    "10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943 "
)
_ASIAN, _WIDE_SIGNS = _among("800-9FA5 AC00-D7FF"), _among("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?{_CASED_LETTERS}", rf"\s?{_WIDE_SIGNS}", r"\s+\z", _ASIAN, r"\p{N}+")
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
_DEEPSEEK_V3 = (r"\p{N}{1,3}", _among("4E00-9FA5 3040-30FF"), "|".join([_DEEPSEEK_WORDS, _LINES, _SPACES]))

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
    Splitting(_DEEPSEEK_LLM): "deepseek-llm",
    Splitting(_DEEPSEEK_CODER): "deepseek-coder",
    Splitting(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
}
SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names.split()}
