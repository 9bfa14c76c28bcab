"""Guesses at the next tokens of requests, from their text so far or from a draft, as many as pay."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from wootz.llm.engine.draft import Draft
from wootz.llm.engine.estimates import Acceptance, Costs
from wootz.llm.engine.passes import MOST_REPLAYED
from wootz.llm.engine.request import Request

MOST_GUESSES = 64  # in one pass
# How often a guess is usually right: if so many last tokens have occurred before, if a draft gives its token at least
# this probability, and before the draft has run. They are near what SmolLM2 gives, and each request corrects them.
_MATCHES = {1: 0.06, 2: 0.18, 3: 0.4, 4: 0.6, 6: 0.8, 10: 0.92, 20: 0.98}
_CONFIDENCES = {0.0: 0.2, 0.2: 0.33, 0.4: 0.57, 0.6: 0.8, 0.8: 0.9, 0.95: 0.99}
_UNSEEN = 0.75
_SURE = 0.9  # with such a chance, a repetition is as good as a draft, and costs nothing


def _usual(chances: Mapping[Any, float], evidence: float) -> float:
    return next((chances[least] for least in reversed(chances) if evidence >= least), min(chances.values()))


class _Record:
    """One request's text as a string, which is quick to search, and how the guesses at it have fared."""

    def __init__(self) -> None:
        self.repeated, self.drafted, self.unseen = Acceptance(), Acceptance(), Acceptance()
        self._text = ""
        # The tokens that may follow that text, each with its usual chance. They count even if they did not pay.
        self._proposed: dict[Acceptance, list[tuple[int, float]]] = {}

    def catch_up(self, ids: list[int]) -> None:
        new, proposed, self._proposed = ids[len(self._text) :], self._proposed, {}
        self._text += "".join(chr(token % sys.maxunicode) for token in new)
        for acceptance, own in proposed.items():
            for (guess, usual), token in zip(own, new, strict=False):
                acceptance.note(usual, guess == token)
                if guess != token:
                    break

    def propose(self, acceptance: Acceptance, token: int, usual: float) -> float:
        """Note a guess, and give its chance if those before it are right."""
        self._proposed.setdefault(acceptance, []).append((token, usual))
        return acceptance.chance(usual)

    def repetition(self) -> tuple[int, int]:
        """Find the latest earlier occurrence of the longest ending. Gives its length, and the position after it."""
        found = 0, 0
        for length in _MATCHES:
            if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            found = length, start + length
        return found


class _Round:
    """The guesses of one pass, as they are added."""

    def __init__(self, costs: Costs, sequences: int, vocab_size: int) -> None:
        self.guesses: dict[Request, list[int]] = {}
        self.chances: dict[Request, float] = {}  # that all of them are right
        self._costs, self._sequences, self._rows, self._vocab_size = costs, sequences, sequences, vocab_size

    def has_room(self, request: Request) -> bool:
        most = min(MOST_REPLAYED, min(request.limit, request.horizon) - len(request.ids)) - 1
        return len(self.guesses.get(request, ())) < most and self._rows < self._sequences + MOST_GUESSES

    def insists(self, request: Request) -> bool:
        return request.speculate is True and request not in self.guesses

    def draft_pays(self, chances: dict[Request, float]) -> bool:
        tokens = sum(self.chances.get(request, 1) * chance for request, chance in chances.items())
        return self._costs.pays(tokens, self._sequences, self._rows, len(chances), draft_passes=1)

    def add(self, request: Request, token: int, chance: float) -> bool:
        """Add a guess if it pays."""
        chance *= self.chances.get(request, 1)
        if not self.has_room(request) or token >= self._vocab_size:
            return False
        if not self.insists(request) and not self._costs.pays(chance, self._sequences, self._rows):
            return False
        self.guesses.setdefault(request, []).append(token)
        self.chances[request], self._rows = chance, self._rows + 1
        return True


class Guesser:
    def __init__(self, draft: Draft | None, draft_share: float | None, vocab_size: int) -> None:
        """`draft_share` is a first estimate of the draft's time, as a share of the model's."""
        self.draft, self.costs, self._vocab_size = draft, Costs(draft_share), vocab_size
        self._records: dict[Request, _Record] = {}
        self._draft_seconds: list[float] = []

    def keep(self, requests: Collection[Request]) -> None:
        self._records = {request: record for request, record in self._records.items() if request in requests}
        if self.draft:
            self.draft.keep(requests)

    def guess(self, decoding: Sequence[Request]) -> dict[Request, list[int]]:
        """Choose the guesses for a pass in which these requests draw a token each."""
        guessing = [request for request in decoding if request.speculate is not False]
        round, self._draft_seconds = _Round(self.costs, len(decoding), self._vocab_size), []
        for request in guessing:
            if request not in self._records:
                self._records[request] = _Record()
            self._records[request].catch_up(request.ids)
            self._from_text(request, round, least_chance=_SURE if self.draft else 0)
        if self.draft:
            self._from_draft(self.draft, [request for request in guessing if request not in round.guesses], round)
        return round.guesses

    def note_pass(self, sequences: int, rows: int, seconds: float, tokens: int) -> None:
        self.costs.note(sequences, rows, seconds, tokens, self._draft_seconds)

    def _from_text(self, request: Request, round: _Round, least_chance: float) -> None:
        record, ids = self._records[request], request.ids
        length, after = record.repetition()
        for offset in range(length):  # a short match is often only a common phrase, which soon goes another way
            token = ids[after + offset % (len(ids) - after)]  # a repetition that reaches the end goes round again
            chance = record.propose(record.repeated, token, _usual(_MATCHES, length + offset))
            if chance < least_chance or not round.add(request, token, chance):
                break

    def _from_draft(self, draft: Draft, requests: list[Request], round: _Round) -> None:
        while requests := list(filter(round.has_room, requests)):
            chances = {request: self._records[request].unseen.chance(_UNSEEN) for request in requests}
            if not round.draft_pays(chances):
                for request in requests:
                    if request not in round.guesses:
                        self._records[request].unseen.fade()
                        self._records[request].drafted.fade()
                if not (requests := list(filter(round.insists, requests))):
                    break
            proposals, seconds = draft.propose({request: round.guesses.get(request, []) for request in requests})
            self._draft_seconds += [seconds] if seconds else []
            requests = []
            for request, (token, confidence) in proposals.items():
                record = self._records[request]
                record.propose(record.unseen, token, _UNSEEN)
                if round.add(request, token, record.propose(record.drafted, token, _usual(_CONFIDENCES, confidence))):
                    requests.append(request)
