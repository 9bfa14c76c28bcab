"""The rows of logits that a piece needs of its pass, how a token is drawn from each, and what its request keeps."""

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.engine.passes import MOST_REPLAYED, Span
from wootz.llm.engine.request import Request
from wootz.llm.engine.sampler import GREEDY, Draw, draw_one
from wootz.llm.engine.scheduler import Piece
from wootz.llm.engine.scoring import score


def span_of(piece: Piece) -> Span:
    request, table, start, ids, _ = piece
    wanted = max(0, piece.end - max(start, request.first_wanted))
    if wanted and request.new_tokens and len(ids) <= MOST_REPLAYED:
        wanted = len(ids)  # which makes it a graph, when recurrent state catches up after a wrong guess
    return Span(table, start, ids, wanted)


def draws_of(piece: Piece, rows: int) -> list[Draw]:
    """Give the draws from the logits of a piece's last tokens."""
    guesses = piece.ids[len(piece.ids) - piece.guesses :]
    return [draw_at(piece.request, position, guesses) for position in range(piece.end - rows, piece.end)]


def draw_at(request: Request, position: int, guesses: list[int]) -> Draw:
    """Give the draw from a position's logits, as it would be if these guesses were right. Some rows need none."""
    if request.adjustments or position < len(request.ids) - 1:
        return Draw(GREEDY)
    history = (request.ids + guesses)[: position + 1] if request.drawing.repetition_penalty != 1 else ()
    return Draw(request.drawing, request.step_after(position), history)


def take(piece: Piece, logits: Array, tokens: list[int], rows: range) -> None:
    """Give a request the scores and the tokens of its rows, up to and including the first that was not guessed."""
    request = piece.request
    for row, position in zip(rows, range(piece.end - len(rows), piece.end), strict=True):
        if request.is_over:
            break
        if position < request.first_wanted:
            continue
        needs_row = request.adjustments or request.logprobs is not None
        values, token = wz.to_numpy(logits[row]) if needs_row else None, tokens[row]
        if request.is_scoring:
            assert values is not None
            request.prompt_scores.append(score(values, request.ids[position + 1], request.logprobs or 0))
            continue
        if values is not None and request.adjustments:
            adjusted = request.adjustments.applied(values, request.ids[request.prompt_tokens :])
            token = draw_one(adjusted, Draw(request.drawing, request.step_after(position), request.ids))
        if values is not None and request.logprobs is not None:
            request.scores[request.new_tokens :] = [score(values, token, request.logprobs)]
        request.ids.append(token)
        if position + 1 < piece.end and token != piece.ids[position + 1 - piece.start]:
            break
