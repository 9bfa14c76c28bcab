"""What a check found."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Literal

Outcome = Literal["passed", "failed", "declined", "unavailable"]
OUTCOMES: tuple[Outcome, ...] = ("passed", "failed", "declined", "unavailable")
DETAILED = 3  # how many failures of one op are shrunk and printed in full


@dataclass(frozen=True)
class Result:
    """The outcome of one case."""

    case: str
    outcome: Outcome
    call: str = ""  # the arguments' types, shapes and layouts
    reason: str | None = None  # why it did not pass
    elements: int = 0  # how many were compared
    nmse: float | None = None  # the squared error over the squared float64 result
    ulps: float | None = None  # the worst error, in units of the output type's last place
    note: str | None = None  # what is worth knowing, but promised by no one
    convention: str | None = None  # another definition of the op, which a wrong result fits
    shrunk: str | None = None  # a small input that fails too, and how
    command: str | None = None  # runs this case again

    def __str__(self) -> str:
        details = {
            "": self.reason,
            "it fits another convention: ": self.convention,
            "shrunk to ": self.shrunk,
            "reproduce: ": self.command,
        }
        lines = [f"{self.outcome.upper()} {self.case}" + (f": {self.call}" if self.call else "")]
        lines += [label + text for label, text in details.items() if text]
        return "\n".join(lines).replace("\n", "\n    ")


@dataclass(frozen=True)
class Report:
    """The results of one op on one implementation. True if it passed."""

    op: str
    implementation: str
    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """No case failed, and the implementation computed something."""
        return not self.failures and any(result.elements for result in self.results)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def counts(self) -> dict[str, int]:
        return {outcome: sum(result.outcome == outcome for result in self.results) for outcome in OUTCOMES}

    @property
    def nmse(self) -> float | None:
        """Gives the worst of any case."""
        return max((result.nmse for result in self.results if result.nmse is not None), default=None)

    @property
    def ulps(self) -> float | None:
        """Gives the worst of any case."""
        return max((result.ulps for result in self.results if result.ulps is not None), default=None)

    def summary(self) -> str:
        return ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items() if count) or "no cases"

    def remarks(self) -> list[str]:
        """Says why cases did not run, and what was noted, each with its number of cases."""
        skipped = (f"{r.outcome}: {r.reason}" for r in self.results if r.outcome in ("declined", "unavailable"))
        notes = (f"note: {result.note}" for result in self.results if result.note)
        tally = Counter([*skipped, *notes])
        return [f"{text} ({count} {'case' if count == 1 else 'cases'})" for text, count in tally.most_common()]

    def details(self) -> list[str]:
        """Returns the first failures in full, and a count of the others by kind."""
        lines = [str(result) for result in self.failures[:DETAILED]]
        if others := Counter(result.case.partition("/")[0] for result in self.failures[DETAILED:]):
            lines.append("also failed: " + ", ".join(f"{kind} ({count})" for kind, count in others.items()))
        return lines

    def as_dict(self) -> dict[str, Any]:
        """Fit for JSON, which has no infinity: such a figure becomes None."""
        own = {
            "op": self.op,
            "implementation": self.implementation,
            "passed": self.passed,
            "counts": self.counts,
        }
        results = [_finite(asdict(result)) for result in self.results]
        return _finite(own | {"nmse": self.nmse, "ulps": self.ulps, "results": results})

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "FAILED" if self.failures else "NOT CHECKED"
        lines = [f"{self.op} on {self.implementation}: {verdict} ({self.summary()})"]
        if self.nmse is not None:
            lines.append(f"worst NMSE {self.nmse:.2g}, worst error {self.ulps:.3g} units in the last place")
        return "\n".join(lines + self.remarks() + self.details())

    __repr__ = __str__  # what pytest shows for `assert report.passed`


def _finite(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
