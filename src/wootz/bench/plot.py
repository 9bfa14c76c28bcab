"""A run as a picture: whole models beside the engines that read their files, or without models, each op's lead."""

import importlib.util
from pathlib import Path
from typing import Any

from wootz.bench.models.speed import WORKS
from wootz.bench.models.subject import FURTHER_TYPES
from wootz.bench.peers import LLAMA, OPENVINO
from wootz.bench.results import OURS, Measurement, Run

FORMATS = (".svg", ".png", ".pdf")
# On a transparent ground, these have contrast with both a white page and a dark one.
_INK, _OURS = "#7d8590", "#2f81f7"
_PEERS = {LLAMA: ("llama.cpp", "#a0a7b0"), OPENVINO: ("OpenVINO GenAI", "#c69026")}  # their names and colours
_HEADLINE = "SmolLM2-1.7B"  # a run that has this model shows no other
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

    models = [m for m in run.measurements if m.group == "model" and any(map(m.fastest_peer, _PEERS))]
    models = [m for m in models if m.shape == _HEADLINE and m.type not in FURTHER_TYPES] or models
    panels = {
        title: chosen
        for title in (WORKS["prefill"].title, WORKS["decode"].title)
        if (chosen := [m for m in models if m.name == title])
    }
    leads = [m for m in run.measurements if m.lead]
    if not leads:
        raise ValueError("--plot needs a run in which wootz met a peer")
    with matplotlib.rc_context(_STYLE):
        height = 0.65 * max(map(len, panels.values())) if panels else 0.22 * len(leads)
        figure = Figure(figsize=(8, 0.9 + height), layout="constrained")
        if panels:
            for axes, title in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
                _speeds(axes, title, panels[title])
            bars, names = figure.axes[0].get_legend_handles_labels()
            figure.legend(bars, names, loc="outside lower left", ncols=3, frameon=False)
        else:
            _leads(figure.subplots(), leads)
        figure.supxlabel(f"{run.machine['processor']}, {run.machine['threads']} threads", x=0.99, ha="right", size=8)
        metadata = {"Date": None} if path.suffix.lower() == ".svg" else None
        figure.savefig(path, transparent=True, dpi=200, metadata=metadata)


def _speeds(axes: Any, title: str, measurements: list[Measurement]) -> None:
    """Draws a bar for each engine. Ours says how many times as fast it is as the fastest of the others."""
    places = range(len(measurements))
    present = [peer for peer in _PEERS if any(m.fastest_peer(peer) for m in measurements)]
    thickness = 0.8 / (1 + len(present))
    ours = [m.work / m.times[OURS].median for m in measurements]
    bars = axes.barh([place - 0.4 for place in places], ours, 0.9 * thickness, align="edge", color=_OURS, label=OURS)
    labels = [f"{_speed(speed)}  ({m.lead:.2f}×)" for speed, m in zip(ours, measurements, strict=True)]
    axes.bar_label(bars, labels, padding=3, size=9, color=_OURS)
    for row, peer in enumerate(present, 1):
        theirs = {
            place - 0.4 + row * thickness: m.work / m.times[variant].median
            for place, m in enumerate(measurements)
            if (variant := m.fastest_peer(peer))
        }
        name, color = _PEERS[peer]
        bars = axes.barh([*theirs], [*theirs.values()], 0.9 * thickness, align="edge", color=color, label=name)
        axes.bar_label(bars, fmt=_speed, padding=3, size=9)
    axes.set_yticks(places, [f"{m.shape} {m.type}" for m in measurements])
    axes.set(xticks=[], xlim=(0, 1.4 * axes.dataLim.xmax), ylim=(len(places) - 0.5, -0.5))
    axes.set_title(f"{title.capitalize()}, tokens/s", loc="left", size=11, weight="bold")


def _speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:.{0 if tokens_per_second >= 100 else 1}f}"


def _leads(axes: Any, measurements: list[Measurement]) -> None:
    places = range(len(measurements))
    axes.bar_label(axes.barh(places, [m.lead for m in measurements], color=_OURS), fmt="%.2f×", padding=3)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_yticks(places, [m.title for m in measurements])
    axes.set(xticks=[], xmargin=0.12, ylim=(len(places) - 0.5, -0.5))
    axes.set_title("Speed of wootz over the fastest peer's", loc="left", size=11, weight="bold")
