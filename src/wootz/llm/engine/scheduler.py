"""Chooses the tokens of each pass, and who has to give up pages. It knows no model."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from wootz.llm.engine.cache import Cache, Table
from wootz.llm.engine.request import Request

# A chat template may rewrite the last tokens of a prompt in the next turn, so a snapshot comes so many before its end.
_TAIL = 16


class Piece(NamedTuple):
    """The tokens of one request in a pass."""

    request: Request
    table: Table
    start: int  # the position of the first
    ids: list[int]
    guesses: int  # so many at the end are not known to be right

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class _Seat(NamedTuple):
    table: Table
    marks: list[int]  # the lengths at which its recurrent state is published


class Scheduler:
    """Serves requests in the order of their arrival.

    One that lacks pages takes those of idle requests, and then those of the latest arrivals, which are set back. What
    they had stays cached for as long as it can, and the rest they compute again. So the earliest always gets on.
    """

    def __init__(self, cache: Cache, batch: int, beside_decoding: int) -> None:
        """A pass has up to `batch` requests, and a chunk of prompt tokens, or `beside_decoding` if some decode."""
        self._cache, self._batch, self._beside_decoding = cache, batch, beside_decoding
        self._seats: dict[Request, _Seat] = {}
        self.preemptions = 0

    @property
    def seated(self) -> Collection[Request]:
        return self._seats.keys()

    def is_decoding(self, request: Request) -> bool:
        """Tell whether a request has drawn a token, and needs only that one fed."""
        seat = self._seats.get(request)
        return seat is not None and request.new_tokens > 0 and seat.table.length == len(request.ids) - 1

    def keep(self, requests: Collection[Request]) -> None:
        """Release the pages of all others."""
        for request in [request for request in self._seats if request not in requests]:
            self._unseat(request)

    def plan(self, queue: Sequence[Request], guesses: Mapping[Request, list[int]]) -> list[Piece]:
        """Reserve the pages of a pass, for these requests in this order. Any other that has pages counts as idle."""
        cache, admits = self._cache, True
        pieces: list[Piece] = []
        budget = self._beside_decoding if any(map(self.is_decoding, queue)) else cache.layout.chunk
        for place, request in enumerate(queue):
            if len(pieces) == self._batch:
                break
            if request not in self._seats:
                if not admits or not budget:
                    continue
                admits = self._admit(request, queue, place, pieces)
            if not (seat := self._seats.get(request)):
                continue
            cache.rewind(table := seat.table, request.first_wanted)  # after a pass that was cut short
            is_decoding, start = self.is_decoding(request), table.length
            most = 1 if is_decoding else min([budget, *(mark - start for mark in seat.marks if mark > start)])
            if not (ids := request.ids[start : start + most]):
                continue
            guessed = guesses.get(request, []) if is_decoding else []
            if not guessed or not self._reserve_guesses(table, 1 + len(guessed)):
                guessed = []
                while not cache.reserve(table, len(ids)) and self._set_back_one(queue, place):
                    pass
            if table.is_in_pass:
                pieces.append(Piece(request, table, start, ids + guessed, len(guessed)))
                budget -= 0 if is_decoding else len(ids)
            else:
                admits = False
        return pieces

    def settle(self, piece: Piece) -> None:
        """Note that a piece has run, and that its request has taken the tokens that it drew."""
        cache, request, table = self._cache, piece.request, piece.table
        cache.advance(table, len(piece.ids))
        if piece.guesses:
            cache.rewind(table, len(request.ids) - 1)
            cache.forget_snapshots(table)
        ends_prompt = table.length == request.prompt_tokens and not cache.slots
        cache.publish(table, request.ids, with_end=ends_prompt or table.length in self._seats[request].marks)

    def _admit(self, request: Request, queue: Sequence[Request], place: int, pieces: list[Piece]) -> bool:
        """Seat a request if there are pages for all its ids. Tells whether later ones may try."""
        cache, known = self._cache, request.ids[: request.first_wanted]
        table, branch = cache.match(known)
        ahead = table.length + cache.layout.page
        if ahead <= len(known) and any(p.start < ahead and p.request.ids[:ahead] == known[:ahead] for p in pieces):
            cache.clear(table)  # another is about to compute its next page
            return True
        while not cache.has_room(table, len(request.ids)):
            if not self._set_back_one(queue, place):
                cache.clear(table)
                return False
        marks = [mark for mark in (branch, request.prompt_tokens - _TAIL) if cache.slots and mark >= ahead]
        self._seats[request] = _Seat(table, marks)
        if request.cached_tokens is None:
            request.cached_tokens = table.length
        return True

    def _reserve_guesses(self, table: Table, count: int) -> bool:
        """Take only pages that nobody uses: a guess is not worth another's work."""
        self._cache.snapshot(table)
        if not (has_room := self._cache.reserve(table, count)):
            self._cache.forget_snapshots(table)
        return has_room

    def _set_back_one(self, queue: Sequence[Request], place: int) -> bool:
        """Take the pages of an idle request, or else of the last behind this place, if there is one."""
        queued = set(queue)
        idle = [request for request in self._seats if request not in queued]
        later = [request for request in reversed(queue[place + 1 :]) if request in self._seats]
        if victims := idle or later:
            self._unseat(victims[0])
            self.preemptions += 1
        return bool(victims)

    def _unseat(self, request: Request) -> None:
        table = self._seats.pop(request).table
        self._cache.publish(table, request.ids, with_end=True)
        self._cache.clear(table)
