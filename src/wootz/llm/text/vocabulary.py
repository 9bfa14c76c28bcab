"""The tokens of a GGUF file: the type that llama.cpp gives each, and which of them end an answer."""

from enum import IntEnum
from typing import Any

from wootz.llm.formats.settings import Settings


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# These are found in a text before it is cut into words, and are written as they are.
LITERAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)

_BAR = "\N{FULLWIDTH VERTICAL LINE}"  # in DeepSeek's tokens
# A file names one end of text, but a chat model ends its turn with any of these.
_ENDS = (
    "</s> <eos> <EOT> _<EOT> [EOS] [EOT] [e~[ <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <|call|> "
    "<|calls|> <|end|> <|end_of_text|> <|endoftext|> <|eom_id|> <|eot|> <|eot_id|> <|flush|> <|ifm|im_end|> "
    f"<|im_end|> <|return|> <{_BAR}end▁of▁sentence{_BAR}>"
)
# The marks for filling in code, by role. They go by these texts where a file does not give their ids.
_MARKS = {
    "fim_pre": f"<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> ▁<PRE> <|code_prefix|> <{_BAR}fim▁begin{_BAR}>",
    "fim_suf": f"<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> ▁<SUF> <|code_suffix|> <{_BAR}fim▁hole{_BAR}>",
    "fim_mid": f"<|fim_middle|> <fim-middle> <fim_middle> <MID> ▁<MID> <|code_middle|> <{_BAR}fim▁end{_BAR}>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CHANNEL_MARKS = "<|start|> <|channel|> <|constrain|> <|message|>"  # gpt-oss's


class Vocabulary:
    """Converters have often got a token's type wrong, so llama.cpp goes by the text of those that it knows."""

    def __init__(self, metadata: Settings) -> None:
        stored = token_list(metadata, "tokens", str)
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(stored)]
        self.types = token_list(metadata, "token_type", int, [int(TokenType.NORMAL)] * len(stored))
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        roles = {role: metadata.ids(f"tokenizer.ggml.{role}_token_id") for role in (*_ENDING_ROLES, *_MARKS)}
        marks = {role: self._find(texts) for role, texts in _MARKS.items() if not roles[role]}
        ends = self._find(_ENDS)
        for index in ends.union(self._find(_CHANNEL_MARKS), *marks.values()):
            self.types[index] = TokenType.CONTROL
        if "<|tool_response>" in self.ids:  # in Gemma 4, </s> is HTML
            for index in self._find("</s>"):
                self.types[index] = TokenType.NORMAL
                ends -= {index}
        ends = ends.union(*((roles | marks)[role] for role in _ENDING_ROLES))
        if self._find("<|call|> <|calls|>") and self._find("<|return|> <|flush|>"):
            ends -= self._find("<|end|>")  # here it only ends a message within the answer
        self.ends = ends

    def _find(self, texts: str) -> frozenset[int]:
        return frozenset(self.ids[text] for text in texts.split() if text in self.ids)


def token_list(metadata: Settings, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """Reads a list of `kind`. With a default, it has one entry for each token."""
    values = metadata.get(key := f"tokenizer.ggml.{name}", list, default)
    kinds = (float, int) if kind is float else (kind,)
    if values and type(values[0]) not in kinds:  # a GGUF list has one type
        raise ValueError(f"{key} needs entries of type {kind.__name__}, got {values[0]!r:.60}")
    if default is not None and len(values) != len(default):
        raise ValueError(f"{key} needs {len(default)} entries, one for each token, got {len(values)}")
    return list(values)
