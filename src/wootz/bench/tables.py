"""A run as text: a line for each measurement as it comes, the verdicts, and whole tables in Markdown."""

from collections.abc import Iterable, Sequence

from wootz.bench import targets
from wootz.bench.models import cache, passes, requests, speculation, strain
from wootz.bench.models.breakdown import WHOLE
from wootz.bench.results import OURS, Measurement, Run, Timing
from wootz.bench.targets import RATIO, SHARE, Verdict

Table = list[list[str]]  # the first row is the heading
_LEGEND = (
    "Figures are medians ± half the distance between the quartiles. * marks a peer that left the rounds early "
    "because it trailed another, and ~ one so slow that its time is estimated from a part of the work."
)


def heading(run: Run) -> str:
    return _plain(_facts(run)) + f"\n\n{_LEGEND}\n"


def line(measurement: Measurement) -> str:
    m = measurement
    if m.fault:
        return f"{m.title}: WRONG, and not timed: {m.fault}"
    if m.group == "breakdown":
        return f"{_title(m)}:\n" + _plain([["", *row] for row in _parts(m)[1:]])
    if m.group == "limits":
        return f"{_title(m)}: {_figure(m, m.limits[m.name])}"
    ratios = [f"{RATIO.format(m.lead)} {m.fastest_peer()}"] if m.lead else []
    ratios += [_share(m)] if m.share else []
    figures = [f"{name} {_figure(m, timing)}" for name, timing in m.times.items()]
    figures += [f"{name}: {reason}" for name, reason in m.missing.items()]
    return f"{_title(m) + ':':54} " + " | ".join(filter(None, [", ".join(ratios), "; ".join(figures)]))


def summary(run: Run) -> str:
    """The targets that the run has figures for, and the cases that miss them."""
    verdicts = [verdict for verdict in targets.verdicts(run) if verdict.cases or not run.filters]
    tables = _verdicts(verdicts), _misses(verdicts)
    return "".join(f"\n{_plain(table)}\n" for table in tables if len(table) > 1)


def markdown(run: Run) -> str:
    verdicts = targets.verdicts(run)
    sections = {"Machine": [["", ""], *_facts(run)], "Targets": _verdicts(verdicts)}
    sections["Cases that miss a target"] = _misses(verdicts)
    groups: dict[str, list[Measurement]] = {}
    for m in run.measurements:
        if m.group == "limits":
            sections["Machine"].append([_title(m), _figure(m, m.limits[m.name])])
        elif m.group == "breakdown":
            groups[f"Breakdown: {_title(m)}"] = [m]
        else:
            groups.setdefault(m.group[0].upper() + m.group[1:], []).append(m)
    for title, group in groups.items():
        sections[title] = _parts(group[0]) if group[0].group == "breakdown" else _comparison(group)
    gaps = dict.fromkeys((name, m.name, reason) for m in run.measurements for name, reason in m.missing.items())
    sections["Why a figure is missing"] = [["Of", "For", "Reason"], *map(list, gaps)]
    parts = [f"## {title}\n\n{_piped(table)}" for title, table in sections.items() if len(table) > 1]
    return "\n\n".join(["# Measurements", _LEGEND, *parts])


def _facts(run: Run) -> Table:
    facts = run.machine | run.peers | ({"only": run.filters} if run.filters else {})
    return list(map(list, facts.items()))


def _verdicts(verdicts: Iterable[Verdict]) -> Table:
    rows = [["Target", "Goal", "Measured", "Verdict"]]
    for target, outcome, figure, cases, misses in verdicts:
        goal = f"{'≤' if target.at_most else '≥'} {target.style.format(target.goal)}"
        measured = "–" if figure is None else target.style.format(figure)
        if figure is not None and cases > 1:
            measured += f" ({'mean' if target.of_mean else 'worst'} of {cases})"
        rows.append(
            [target.text, goal, measured, f"{outcome} in {len(misses)}" if 0 < len(misses) < cases else outcome]
        )
    return rows


def _misses(verdicts: Iterable[Verdict]) -> Table:
    return [["Case", "Measured", "Goal"]] + [
        [title, "wrong" if figure is None else target.style.format(figure), target.style.format(target.goal)]
        for target, *_, misses in verdicts
        for title, figure in misses
    ]


def _comparison(group: Sequence[Measurement]) -> Table:
    names = list(dict.fromkeys([OURS, *sorted({name for m in group for name in (*m.times, *m.missing)})]))
    rivals = {strain.GROUP: "the usual", passes.GROUP: passes.ONE_ROW, cache.GROUP: f"a {cache.FLOAT16}"}
    rivals |= {speculation.GROUP: speculation.PLAIN, requests.SECOND_TURN: f"the {requests.AFRESH}"}
    rival = rivals.get(group[0].group, "the fastest peer")
    rows = [["Case", *names, f"Against {rival}", "Against the machine"]]
    for m in group:
        figures = [_figure(m, m.times[name]) if name in m.times else "" for name in names]
        figures[0] = "wrong" if m.fault else figures[0]
        rows.append([_title(m), *figures, RATIO.format(m.lead) if m.lead else "", _share(m) if m.share else ""])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [[cell or "–" for cell in row] for row in zip(*columns, strict=True)]


def _parts(m: Measurement) -> Table:
    ranked = sorted(m.times.items(), key=lambda item: (item[0] != WHOLE, -item[1].median))
    return [["Op", "Time", "Share of the whole"]] + [
        [name, _figure(m, timing), f"{timing.median / m.times[WHOLE].median:.1%}"] for name, timing in ranked
    ]


def _title(m: Measurement) -> str:
    return m.title + " (busy machine)" * m.crowded


def _share(m: Measurement) -> str:
    return f"{SHARE.format(m.share)} of {m.limit}"


def _figure(m: Measurement, timing: Timing) -> str:
    value, unit = timing.median, "s"
    if m.unit:
        value, unit = m.work / value, f"{m.unit}/s"
    elif value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "µs")
    text = f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
    if timing.note:
        return f"~{text}" if timing.note.startswith("estimated") else f"{text}*"
    return text if timing.spread is None else f"{text} ±{timing.spread:.0%}"


def _plain(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _piped(table: Table) -> str:
    head, *body = table
    rows = [head, ["---"] * len(head), *body]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
