"""Finds stop strings in text as it comes, at a cost that hardly grows with their number."""

import bisect
from collections.abc import Iterable


class Stops:
    """Passes text on up to the first stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.found = False
        self.held = ""
        self._starts: list[int] = []  # the places in `held` at which a stop string may have begun
        # Sorted, and none begins with another, which would match first. So only a text's two neighbours can match it.
        self._sorted: list[str] = []
        for stop in sorted(stops):
            if not (self._sorted and stop.startswith(self._sorted[-1])):
                self._sorted.append(stop)

    def add(self, new: str) -> str:
        """Gives the text that is now known to come before any stop string."""
        if not self._sorted:
            return new
        text, starts = self.held + new, []
        for start in [*self._starts, *range(len(self.held), len(text))]:
            rest = text[start:]
            after = bisect.bisect_right(self._sorted, rest)
            if after > 0 and rest.startswith(self._sorted[after - 1]):
                self.found, self.held, self._starts = True, "", []
                return text[:start]
            if after < len(self._sorted) and self._sorted[after].startswith(rest):
                starts.append(start)
        end = starts[0] if starts else len(text)
        self.held, self._starts = text[end:], [start - end for start in starts]
        return text[:end]
