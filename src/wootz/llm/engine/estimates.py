"""What guesses are worth, as measured: how often they are right, and what a further row adds to a pass."""

import math
from collections.abc import Sequence

_LEARNING = 0.2  # how far a surprise moves the logarithm of the odds
_FADING = 0.98
_ROW = 0.15  # a further row is taken to cost this share of a pass of one, until it is measured
_DRIFT = 0.005  # of an estimate toward its first value, in a pass that does not measure it
_STALL = 0.3  # a time that is further off than this logarithm is taken for a disturbance, and counts only so far


class Acceptance:
    """Follows how much more or less often than usual one request's guesses of one kind have been right of late."""

    def __init__(self) -> None:
        self._log_odds = 0.0

    def chance(self, usual: float) -> float:
        return 1 / (1 + (1 / usual - 1) * math.exp(-self._log_odds))

    def note(self, usual: float, was_right: bool) -> None:
        self._log_odds += _LEARNING * (was_right - self.chance(usual))

    def fade(self) -> None:
        """Let a kind that is not being tried drift back to the usual, so that in time it is tried again."""
        self._log_odds *= _FADING


class Costs:
    """Compares passes that follow each other, since the speed drifts with the context and with the machine's load."""

    def __init__(self, draft_share: float | None) -> None:
        # The time of a draft's pass, as a share of one without guesses.
        self.draft = self._first_draft = draft_share or 0.0
        # How much faster than by plain decoding a token would come later. Only a draft can be counted on for that.
        self.gain = 1.0
        self._growth: dict[int, float] = {}  # by rows: the logarithm of the factor by which one more slows a pass
        self._samples: dict[int, int] = {}
        self._last: tuple[int, int, float] | None = None

    def factor(self, sequences: int, rows: int) -> float:
        """Give the time of a pass of so many rows, as a multiple of one with a row for each sequence."""
        return math.exp(sum(map(self._growth_at, range(sequences, rows))))

    def pays(self, tokens: float, sequences: int, rows: int, more_rows: int = 1, draft_passes: int = 0) -> bool:
        """Tell whether so many expected tokens come sooner through more work on this pass than through later ones."""
        cost = self.factor(sequences, rows + more_rows) - self.factor(sequences, rows) + draft_passes * self.draft
        return tokens > cost * sequences * self.gain

    def note(self, sequences: int, rows: int, seconds: float, tokens: int, draft_seconds: Sequence[float]) -> None:
        """Take in the time of a pass that gave so many tokens, and those of the draft's passes before it."""
        if self._last and self._last[0] == sequences:
            self._compare(self._last[1], rows, math.log(seconds / self._last[2]))
        self._last, factor = (sequences, rows, seconds), self.factor(sequences, rows)
        for each in draft_seconds:
            self.draft *= math.exp(0.1 * _clipped(math.log(each * factor / seconds / self.draft)))
        if not draft_seconds:  # a draft that only seemed dear would never be timed again
            self.draft += _DRIFT * (self._first_draft - self.draft)
        if self.draft:
            cost = factor + len(draft_seconds) * self.draft
            self.gain = max(1.0, self.gain + 0.05 * (tokens / sequences - self.gain * cost))

    def _compare(self, before: int, rows: int, change: float) -> None:
        if before == rows:  # a next row that only seemed dear would never be tried again
            self._growth[rows] = (1 - _DRIFT) * self._growth_at(rows) + _DRIFT * _prior_growth(rows)
            return
        between = range(min(before, rows), max(before, rows))
        error = _clipped((change if rows > before else -change) - sum(map(self._growth_at, between)))
        for count in between:
            samples = self._samples[count] = self._samples.get(count, 0) + 1
            self._growth[count] = max(0.0, self._growth_at(count) + max(1 / (samples + 2), 0.05) * error / len(between))

    def _growth_at(self, rows: int) -> float:
        return self._growth.get(rows, _prior_growth(rows))


def _prior_growth(rows: int) -> float:
    return math.log((1 + _ROW * rows) / (1 + _ROW * (rows - 1)))


def _clipped(error: float) -> float:
    return min(max(error, -_STALL), _STALL)
