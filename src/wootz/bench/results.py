"""What a run measured. Tables, verdicts and the plot are made from this alone, and it round-trips as JSON."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

OURS = "wootz"
ABSENT, LEFT_OUT = "not installed", "left out"
PARTS = ("1.7B", "small", "rowwise", "products", "hybrid", "experts")  # together they are a whole run


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)  # for the measurement's `work`, one figure a round
    note: str = ""  # why it left the rounds early

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float | None:
        """Half the distance between the quartiles, as a share of the median."""
        if len(self.seconds) < 2:
            return None
        low, middle, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2 / middle


@dataclass
class Measurement:
    """Contenders that took turns at one piece of work."""

    group: str  # a family of ops, or "limits", "model", "passes", "loading", "breakdown", "strain" or "startup"
    name: str  # the op, or what the model does
    shape: str = ""  # or the model
    rows: int = 0
    type: str = ""
    work: float = 0  # in `unit`s; without a unit, results are times
    unit: str = ""
    times: dict[str, Timing] = field(default_factory=dict)
    limits: dict[str, Timing] = field(default_factory=dict)  # the machine's time for as many bytes or FLOPs
    missing: dict[str, str] = field(default_factory=dict)  # why a contender has no time
    fault: str = ""  # what was wrong with our result, in which case nothing was timed
    crowded: bool = False  # other processes took cores that the contenders needed

    @property
    def title(self) -> str:
        rows = f"{self.rows} row{'s' * (self.rows > 1)}" if self.rows else ""
        return ", ".join(filter(None, (self.name, self.shape, rows, self.type)))

    def fastest_peer(self, prefix: str = "") -> str | None:
        peers = [name for name in self.times if not name.startswith(OURS) and name.startswith(prefix)]
        return min(peers, key=lambda name: self.times[name].median, default=None)

    def speedup(self, peer: str | None) -> float | None:
        if peer not in self.times or OURS not in self.times:
            return None
        return self.times[peer].median / self.times[OURS].median

    @property
    def lead(self) -> float | None:
        """Our speed over the fastest peer's."""
        return self.speedup(self.fastest_peer())

    @property
    def limit(self) -> str | None:
        return min(self.limits, key=lambda name: self.limits[name].median, default=None)

    @property
    def share(self) -> float | None:
        """Our speed over the machine's."""
        if self.limit is None or OURS not in self.times:
            return None
        return self.limits[self.limit].median / self.times[OURS].median


@dataclass
class Run:
    machine: dict[str, str]
    peers: dict[str, str]  # each one's version, or why it did not run
    filters: str = ""  # empty for a whole run
    finished: bool = False
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return self.finished and not self.filters and ABSENT not in self.peers.values()

    def as_json(self, **extras: Any) -> str:
        return json.dumps(asdict(self) | extras, indent=1)

    @classmethod
    def merged(cls, runs: Sequence[Self]) -> Self:
        """Joins runs of one machine. Where two measured the same, the later one counts."""
        if len(runs) == 1:
            return runs[0]
        for fact in ("processor", "threads", "device"):
            if len(values := {run.machine.get(fact, "none") for run in runs}) > 1:
                raise ValueError(f"runs to be merged need the same {fact}, got {' and '.join(sorted(values))}")
        machine, peers = _joined([run.machine for run in runs]), _joined([run.peers for run in runs])
        peers |= {name: ABSENT for run in runs for name, state in run.peers.items() if state == ABSENT}
        latest = {(m.group, m.title): m for run in runs for m in run.measurements}
        filters = "" if _are_whole(runs) else "; ".join(dict.fromkeys(run.filters or "everything" for run in runs))
        return cls(machine, peers, filters, all(run.finished for run in runs), list(latest.values()))

    @classmethod
    def load(cls, path: Path) -> Self:
        def measurement(fields: dict[str, Any]) -> Measurement:
            timings: dict[str, Any] = {
                kind: {name: Timing(**timing) for name, timing in fields[kind].items()} for kind in ("times", "limits")
            }
            return Measurement(**fields | timings)

        try:
            saved = json.loads(path.read_bytes())
            measurements = list(map(measurement, saved["measurements"]))
            return cls(saved["machine"], saved["peers"], saved["filters"], saved["finished"], measurements)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a saved benchmark run: {error!r}") from None


def _joined(facts: Sequence[dict[str, str]]) -> dict[str, str]:
    """Lists all the values that each fact has."""
    names = dict.fromkeys(name for own in facts for name in own)
    return {name: "; ".join(dict.fromkeys(own[name] for own in facts if name in own)) for name in names}


def _are_whole(runs: Sequence[Run]) -> bool:
    """Tells whether these runs have every part, and none of them lacks peers or rounds."""
    if any(LEFT_OUT in run.peers.values() or "--rounds" in run.filters for run in runs):
        return False
    parts: set[str] = set()
    for words in (run.filters.split() for run in runs):
        if set(words[::2]) <= {"--part"}:
            parts.update(words[1::2] or PARTS)
    return parts == set(PARTS)
