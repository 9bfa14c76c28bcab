"""Tells that a text has too many tokens without tokenizing it whole, which takes 160 bytes for each character."""

import bisect
import re

import tokenizers

_WINDOW = 2**16  # characters
_SETTLED = _WINDOW * 7 // 8  # the tokens after these characters may change with the text that follows
_CUT_COST = 8  # more tokens than a cut can add, such as the space that SentencePiece puts before a text


def surely_exceeds(codec: tokenizers.Tokenizer, text: str, max_tokens: int) -> bool:
    """Counts a window at a time, and errs low. The length alone tells too little: a token may have 256 characters."""
    if len(text) <= _WINDOW:
        return False
    text = _without_swallowed_space(codec, text)
    start = count = 0
    while count <= max_tokens and start < len(text) - _WINDOW:
        tokens, characters = _settled_part(codec.encode(text[start : start + _WINDOW], add_special_tokens=False))
        start, count = start + characters, count + max(tokens - _CUT_COST, 0)
    return count > max_tokens


def _settled_part(window: tokenizers.Encoding) -> tuple[int, int]:
    """Gives its tokens and its characters. It ends between words if it can, where a cut changes no token."""
    offsets, words = window.offsets, window.word_ids
    tail = range(bisect.bisect_left(offsets, (_SETTLED,)), len(offsets))
    if not tail:
        return len(offsets), _WINDOW
    cut = next((token for token in tail[:16] if words[token] != words[token - 1]), tail.start)
    return cut, offsets[cut][0]


def _without_swallowed_space(codec: tokenizers.Tokenizer, text: str) -> str:
    """Some tokens swallow any amount of white space beside them, which a window without them would count."""
    added = codec.get_added_tokens_decoder().values()
    if left := "|".join(re.escape(token.content) for token in added if token.lstrip):
        text = re.sub(rf"(?<!\s)\s++(?={left})", "", text)
    if right := "|".join(re.escape(token.content) for token in added if token.rstrip):
        text = re.sub(rf"({right})\s+", r"\1", text)
    return text
