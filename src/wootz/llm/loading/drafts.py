"""Whether one model can guess for another."""

from wootz.llm.loading.checkpoint import Checkpoint
from wootz.llm.text.tokenizer import Tokenizer

_MOST_PADDING = 512  # tokens. The sizes of one family pad their vocabulary to different lengths.


def require_same_vocabulary(model: Checkpoint, draft: Checkpoint) -> None:
    own, other = model.architecture.vocab_size, draft.architecture.vocab_size
    needs = "draft needs the vocabulary of the model"
    if not isinstance(model.tokenizer, Tokenizer) or not isinstance(draft.tokenizer, Tokenizer):
        if own != other:
            raise ValueError(f"{needs}, of {own} tokens, got {other}")
        return
    if abs(own - other) > _MOST_PADDING:
        raise ValueError(f"{needs}, of {own} tokens, got {other}")
    for token in range(min(own, other)):
        text, theirs = model.tokenizer.codec.id_to_token(token), draft.tokenizer.codec.id_to_token(token)
        if text != theirs and text is not None and theirs is not None:
            raise ValueError(f"{needs}, where token {token} is {text!r:.40}, got {theirs!r:.40}")
