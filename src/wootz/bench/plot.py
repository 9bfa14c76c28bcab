"""A run as a picture: whole models beside llama.cpp, or in a run without them, each op's lead."""

import importlib.util
from pathlib import Path
from typing import Any

from wootz.bench.models.speed import WORKS
from wootz.bench.peers import LLAMA
from wootz.bench.results import OURS, Measurement, Run

FORMATS = (".svg", ".png", ".pdf")
# On a transparent ground, these have contrast with both a white page and a dark one.
_INK, _OURS, _THEIRS = "#7d8590", "#2f81f7", "#a0a7b0"
_STYLE: Any = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    **{f"axes.spines.{side}": False for side in ("top", "right", "bottom")},
    "font.size": 10,
    "ytick.major.size": 0,
    "svg.hashsalt": "wootz",  # the same run gives the same file
}


def require(path: Path) -> None:
    """Whatever would stop `draw`, found before a long run."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot needs a name that ends in {', '.join(FORMATS)}, got {path}")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install 'wootz[bench]'")


def draw(run: Run, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = [m for m in run.measurements if m.group == "model" and m.fastest_peer(LLAMA)]
    panels = {
        title: chosen
        for title in (WORKS["prefill"].title, WORKS["decode"].title)
        if (chosen := [m for m in models if m.name == title])
    }
    leads = [m for m in run.measurements if m.lead]
    if not leads:
        raise ValueError("--plot needs a run in which wootz met a peer")
    with matplotlib.rc_context(_STYLE):
        height = 0.4 * max(map(len, panels.values())) if panels else 0.22 * len(leads)
        figure = Figure(figsize=(8, 0.9 + height), layout="constrained")
        if panels:
            for axes, title in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
                _speeds(axes, title, panels[title])
            bars, names = axes.get_legend_handles_labels()
            figure.legend(bars, names, loc="outside lower left", ncols=2, frameon=False)
        else:
            _leads(figure.subplots(), leads)
        figure.supxlabel(f"{run.machine['processor']}, {run.machine['threads']} threads", x=0.99, ha="right", size=8)
        metadata = {"Date": None} if path.suffix.lower() == ".svg" else None
        figure.savefig(path, transparent=True, dpi=200, metadata=metadata)


def _speeds(axes: Any, title: str, measurements: list[Measurement]) -> None:
    places = range(len(measurements))
    ours = [m.work / m.times[OURS].median for m in measurements]
    leads = [m.lead or 0 for m in measurements]
    bars = axes.barh([place - 0.2 for place in places], ours, 0.38, color=_OURS, label=OURS)
    labels = [f"{speed:.0f}  ({lead:.2f}×)" for speed, lead in zip(ours, leads, strict=True)]
    axes.bar_label(bars, labels, padding=3, size=9, color=_OURS)
    theirs = [speed / lead for speed, lead in zip(ours, leads, strict=True)]
    bars = axes.barh([place + 0.2 for place in places], theirs, 0.38, color=_THEIRS, label=LLAMA)
    axes.bar_label(bars, fmt="%.0f", padding=3, size=9)
    axes.set_yticks(places, [f"{m.shape} {m.type}" for m in measurements])
    axes.set(xticks=[], xlim=(0, 1.35 * max(ours + theirs)), ylim=(len(places) - 0.5, -0.5))
    axes.set_title(f"{title.capitalize()}, tokens/s", loc="left", size=11, weight="bold")


def _leads(axes: Any, measurements: list[Measurement]) -> None:
    places = range(len(measurements))
    axes.bar_label(axes.barh(places, [m.lead for m in measurements], color=_OURS), fmt="%.2f×", padding=3)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_yticks(places, [m.title for m in measurements])
    axes.set(xticks=[], xmargin=0.12, ylim=(len(places) - 0.5, -0.5))
    axes.set_title("Speed of wootz over the fastest peer's", loc="left", size=11, weight="bold")
