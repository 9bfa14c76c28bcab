"""A small model that follows the requests of a large one, and says what it would draw next."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import wootz as wz
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.cache import Layout, Table, common_length
from wootz.llm.engine.passes import Runner, Span
from wootz.llm.engine.request import Request
from wootz.llm.engine.sampler import Draw
from wootz.llm.engine.state import CHUNK


@dataclass
class _Follower:
    table: Table
    sure: int = 0  # so many ids it has from its request
    guesses: list[int] = field(default_factory=list)  # which it has been fed after those


class Draft:
    """It has a pool of its own, with prefixes as the model's has. A request that finds no room there gets no guess."""

    def __init__(self, decoder: Decoder, layout: Layout) -> None:
        self._decoder, self._layout = decoder, layout
        self._restart()

    def keep(self, requests: Collection[Request]) -> None:
        """Release the pages of all others."""
        if not self.runner.is_sound:
            self._restart()
        self.runner.is_sound = False
        for request in [request for request in self._followers if request not in requests]:
            table = self._rewound(request)
            self.runner.cache.publish(table, request.ids, with_end=True)
            self.runner.cache.clear(self._followers.pop(request).table)
        self.runner.is_sound = True

    def prepare(self, request: Request) -> None:
        """Load or compile the kernels for a request, by recording passes without running them."""
        draws = [_draw(request, 0)]
        self.runner.rehearse([min(len(request.ids) + 1, CHUNK, self._decoder.architecture.max_context)], 1, draws)
        for rows in (1, 2):
            self.runner.rehearse([rows], rows, draws * rows)
            wz.softmax(self.runner.new_logits(rows))

    def propose(self, guesses: Mapping[Request, list[int]]) -> tuple[dict[Request, tuple[int, float]], float | None]:
        """Run a pass, and give each request's next token after these guesses, with the draft's probability of it.

        One that is still far behind gets none. Also gives the seconds of the pass, if it is a usual one.
        """
        runner, spans, budget = self.runner, {}, CHUNK
        runner.is_sound = False
        for request, own in guesses.items():
            if span := self._span(request, own, budget):
                spans[request], budget = span, budget - len(span.ids)
        draws = [_draw(request, span.end - 1) for request, span in spans.items() for _ in range(span.wanted)]
        proposals, seconds = {}, None
        if spans:
            logits, tokens, seconds = runner.run(list(spans.values()), draws)
            probabilities, row = wz.softmax(logits), -1
            for request, span in spans.items():
                runner.cache.advance(span.table, len(span.ids))
                if not guesses[request]:
                    runner.cache.forget_snapshots(span.table)
                    runner.cache.snapshot(span.table)
                    runner.cache.publish(span.table, request.ids, with_end=False)
                if span.wanted:
                    token = tokens[row := row + span.wanted]
                    proposals[request] = token, wz.to_numpy(probabilities[row, token : token + 1]).item()
        runner.is_sound = True
        return proposals, seconds

    def _span(self, request: Request, guesses: list[int], budget: int) -> Span | None:
        cache, model = self.runner.cache, self._decoder.architecture
        if len(request.ids) + len(guesses) > model.max_context or budget <= 0:
            return None
        if request not in self._followers:
            table = cache.match(request.ids[:-1]).table
            self._followers[request] = _Follower(table, table.length)
        follower = self._followers[request]
        if guesses:
            table, ids, follower.guesses = follower.table, guesses[-1:], list(guesses)
        else:
            table = self._rewound(request)
            ids, follower.sure, follower.guesses = request.ids[table.length :][:budget], len(request.ids), []
        if not cache.has_room(table, len(request.ids)) or not cache.reserve(table, len(ids)):
            return None
        # After a step whose guesses were all right it is two tokens behind. With all their logits, that is a graph too.
        wanted = 0 if table.length + len(ids) < len(request.ids) else 2 if len(ids) == 2 else 1
        # The model's vocabulary may be padded further than the draft's.
        return Span(table, table.length, [min(token, model.vocab_size - 1) for token in ids], wanted)

    def _rewound(self, request: Request) -> Table:
        """Give a request's table without the guesses that were wrong."""
        follower = self._followers[request]
        right = common_length(follower.guesses, request.ids[follower.sure :])
        self.runner.cache.rewind(follower.table, min(follower.sure + right, len(request.ids) - 1))
        return follower.table

    def _restart(self) -> None:
        self._followers: dict[Request, _Follower] = {}
        self.runner = Runner(self._decoder, self._layout, CHUNK)


def _draw(request: Request, position: int) -> Draw:
    """The draft draws with the request's seed and step, so like distributions give like tokens."""
    return Draw(request.drawing._replace(repetition_penalty=1.0), request.step_after(position))
