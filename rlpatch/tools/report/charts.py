"""The page's plots, as plotly.js figures. A long run is averaged down to what a screen can show."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlpatch.telemetry.generation.periods import IDLE_S
from rlpatch.telemetry.rows import printable
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.detectors.rollout_mismatch import MEASURES
from rlpatch.tools.diagnose.fitting import line, trend
from rlpatch.tools.diagnose.table import Column, Steps, median
from rlpatch.tools.diagnose.verdict import Diagnosis
from rlpatch.tools.report.gains import LEARNING

MOST_POINTS, MOST_HEAT_COLUMNS, MOST_HEAT_CELLS = 1500, 300, 150_000
MOST_PHASES, MOST_REPLICAS, FEW_POINTS = 7, 64, 12
# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c6bb1")
GREY, INK, RED = "#b9c0c9", "#1f2933", "#c62828"
MEMORY = {
    "device_peak": "device peak",
    "device_reserved": "device reserved",
    "device_allocated": "device allocated",
    "device_total": "device size",
    "host": "host, largest process",
    "node": "host, whole node",
}
GIB = 1 << 30
Trace = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    """One plot: plotly.js traces, with the text and layout that `page.html` draws around them."""

    title: str
    caption: str
    unit: str = ""
    traces: list[Trace] = field(default_factory=list)  # with none, the caption says why
    y_axis: dict[str, Any] = field(default_factory=dict)
    height: int = 320
    wide: bool = True
    x_unit: str = "step"


def charts_of(diagnosis: Diagnosis) -> list[Chart]:
    """Return one run's plots, in the page's order. A run with no timed step has none."""
    steps = diagnosis.steps
    if not steps.timed:
        return []
    colours = _colours(steps)
    with np.errstate(all="ignore"):
        per_token = [_per_token(steps, colours), _at_equal_tokens(steps, colours)]
        others = [*_running_samples(steps), _heat_map(steps), _memory(steps), _lengths(steps)]
        return [*_evidence(diagnosis), _phases(diagnosis, colours), *per_token, *others]


def comparison_charts(runs: Sequence[Steps], names: Sequence[str]) -> list[Chart]:
    """Return the plots that draw two runs together: their times, and what they learned."""
    labelled = list(zip(runs, names, (COLOURS[1], COLOURS[0]), strict=True))

    def steady_lines(columns: Sequence[Column]) -> list[Trace]:
        pairs = zip(labelled, columns, strict=True)
        return [_line(steps, _steady(steps, column), name, colour) for (steps, name, colour), column in pairs]

    caption = "Without warm-up, validation and checkpoints."
    charts = [Chart("Step time", caption, "seconds", steady_lines([steps.busy for steps in runs]), wide=False)]
    with np.errstate(all="ignore"):
        per_token = [
            1e6 * steps.phases[update] / steps.figures["tokens"]
            for steps in runs
            if (update := _trainers_update(steps)) and "tokens" in steps.figures
        ]
    if len(per_token) == len(runs):
        charts.append(Chart("Training time per token", caption, "µs", steady_lines(per_token), wide=False))
    caption = "Two runs differ even with one seed. A line ends where it stops being a number."
    for metric, title in LEARNING.items():
        traces = [
            _line(steps, steps.learning[metric], name, colour)
            for steps, name, colour in labelled
            if metric in steps.learning
        ]
        if traces:
            charts.append(Chart(title, caption, "", traces, wide=False))
    return charts


def _trainers_update(steps: Steps) -> str | None:
    """Return the name of the trainer's own timer for the update, which a log and a record both have."""
    return next((name for name in phases.TRAINING if name in steps.phases), None)


def _text(name: object) -> str:
    """Escape a name, since plotly.js obeys some tags in it, and %{...} in a hover text."""
    return html.escape(printable(name), quote=False).replace("%", "&#37;")


def _thinned(values: Column, most: int = MOST_POINTS) -> Column:
    """Return at most `most` points, each the mean of consecutive steps."""
    starts = np.arange(0, len(values), -(-len(values) // most) or 1)
    known = np.isfinite(values)
    sums = np.add.reduceat(np.where(known, values, 0), starts, dtype=float)
    counts = np.add.reduceat(known, starts, dtype=int)
    return np.where(counts, sums / np.maximum(counts, 1), np.nan)


def _listed(values: Column, digits: int = 5) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if np.isfinite(value) else None for value in values.tolist()]


def _steady(steps: Steps, values: Column) -> Column:
    return np.where(steps.steady, values, np.nan) if steps.steady.any() else values


def _line(steps: Steps, values: Column, name: str, colour: str, **style: Any) -> Trace:
    is_known = np.isfinite(values)
    x, y = (
        _thinned(axis[is_known]) if is_known.any() else axis[is_known] for axis in (steps.number.astype(float), values)
    )
    return {
        "type": "scatter",
        "mode": "lines" if len(x) > FEW_POINTS else "lines+markers",
        "name": _text(name),
        "x": _listed(x.round(), 15),
        "y": _listed(y),
        "line": {"color": colour, "width": 1.6, **style},
    }


def _largest(columns: dict[str, Column]) -> list[str]:
    """Return the phases that are large enough to plot, the largest first."""
    sums = {name: float(np.nansum(column)) for name, column in columns.items()}
    large = [name for name in sums if sums[name] > 0.01 * sum(sums.values())]
    return sorted(large, key=lambda name: -sums[name])[:MOST_PHASES]


def _colours(steps: Steps) -> dict[str, str]:
    """Give each phase one colour for all plots."""
    names = dict.fromkeys((*_largest(steps.phases), *_model_phases(steps)))
    return {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(names)}


def _model_phases(steps: Steps) -> dict[str, Column]:
    """Return the phases whose time should follow tokens, as the ranks timed them if they did."""
    in_model = {
        name: column for name, column in steps.finest_phases.items() if name in (*phases.TRAINING, *phases.FORWARD)
    }
    of_ranks = {name: column for name, column in in_model.items() if steps.ranks and name in steps.ranks.working}
    return of_ranks or in_model


def _evidence(diagnosis: Diagnosis) -> Iterator[Chart]:
    """Yield a plot for each finding whose figure no other plot shows."""
    steps = diagnosis.steps
    for finding in diagnosis.findings:
        if finding.kind == "rollout_mismatch":
            figure = str(finding.evidence["figure"])
            title, columns = "Rollout engine against trainer", {MEASURES[figure].name: steps.figure(figure)}
        elif finding.kind == "no_gradient":
            names = [name for name in ("grad_norm", "reward") if name in steps.learning]
            title, columns = "Gradient norm and reward", {LEARNING[name]: steps.learning[name] for name in names}
        elif finding.kind == "slow_checkpoint":
            seconds = steps.pauses["checkpoint"]
            title, columns = "Checkpoints", {"seconds": np.where(seconds > 0, seconds, np.nan)}
        else:
            continue
        traces = [
            _line(steps, column, name, colour) for (name, column), colour in zip(columns.items(), COLOURS, strict=False)
        ]
        if traces:
            yield Chart(title, "The figures behind the finding above.", "", traces, {"rangemode": "tozero"})


def _phases(diagnosis: Diagnosis, colours: dict[str, str]) -> Chart:
    """Plot each step's time as stacked phases, with the findings marked."""
    steps = diagnosis.steps
    step_s = np.where(np.isfinite(steps.busy), steps.busy, np.where(steps.in_phases > 0, steps.in_phases, np.nan))
    parts = {name: np.nan_to_num(steps.phases[name]) + 0 * step_s for name in _largest(steps.phases)}
    layers = [(name, column, colours[name]) for name, column in parts.items()]
    layers.append(
        ("the rest" if parts else "step", np.maximum(step_s - sum(parts.values()), 0), GREY if parts else COLOURS[0])
    )
    traces: list[Trace] = [
        _line(steps, column, name, colour, width=0)
        | {"stackgroup": "step", "fillcolor": f"{colour}cc", "mode": "lines"}
        for name, column, colour in layers
    ]
    if len(steps) <= FEW_POINTS:
        for trace, (_, _, colour) in zip(traces, layers, strict=True):
            trace.update(type="bar", marker={"color": colour})
    for finding in diagnosis.findings:
        rows = np.flatnonzero(np.isin(steps.number, finding.at))[:MOST_POINTS]
        if len(rows) and finding.phase not in steps.pauses:
            marker = {"symbol": "triangle-down", "size": 9, "color": RED if finding.fault else INK}
            points = {"x": steps.number[rows].tolist(), "y": _listed(step_s[rows]), "cliponaxis": False}
            traces.append({"mode": "markers", "name": finding.kind.replace("_", " "), "marker": marker, **points})
    caption = "Each step's time, by phase. Validation and checkpoints are left out."
    return Chart("Phases over time", caption, "seconds", traces, {"rangemode": "tozero"}, 340)


def _per_token(steps: Steps, colours: dict[str, str]) -> Chart:
    tokens = steps.figures.get("tokens")
    load = steps.load if tokens is None else tokens
    if load is None:
        return Chart("Time per token", "The log has no token counts.", wide=False)
    unit, scale = ("µs per token", 1e6) if tokens is not None else ("seconds, at the usual batch", median(load))
    columns = _model_phases(steps) or {"step": steps.busy}
    traces = [
        _line(steps, _steady(steps, scale * column / load), name, colours.get(name, INK))
        for name, column in columns.items()
    ]
    caption = "Fixed costs make this fall as batches grow, and attention makes it rise."
    return Chart("Time per token", caption, unit, traces, {"rangemode": "tozero"}, wide=False)


def _at_equal_tokens(steps: Steps, colours: dict[str, str]) -> Chart:
    """Plot each phase's drift once the effect of tokens has been fitted and taken out."""
    traces = []
    for name, column in (_model_phases(steps) or {"step": steps.busy}).items():
        if fitted := trend(steps, column):
            age = steps.age[fitted.rows]
            start, slope = line(age, fitted.adjusted)
            scale, colour = max(start, fitted.adjusted.min()), colours.get(name, INK)
            seen, straight = np.full((2, len(steps)), np.nan)
            seen[fitted.rows] = 100 * (fitted.adjusted / scale - 1)
            straight[fitted.rows] = 100 * ((start + slope * (age - age.min())) / scale - 1)
            traces.append(_line(steps, seen, name, colour) | {"legendgroup": _text(name), "opacity": 0.75})
            guide = {"showlegend": False, "hoverinfo": "skip", "legendgroup": _text(name)}
            traces.append(_line(steps, straight, name, colour, dash="dot", width=2) | guide)
    caption = "With the effect of tokens fitted and taken out. A healthy phase is flat."
    title = "Change at equal tokens"
    return Chart(title, caption if traces else "Too few steps for a trend.", "% of the start", traces, wide=False)


def _running_samples(steps: Steps) -> Iterator[Chart]:
    """Yield a plot of each replica's running samples through the last step's generation, if the record has them."""
    if not steps.last_generation:
        return
    start = min(periods[0].began for periods in steps.last_generation.values())
    traces = []
    for number, periods in enumerate(list(steps.last_generation.values())[:MOST_REPLICAS]):
        points: list[tuple[float, float]] = []
        for period in periods:
            if points and period.began > points[-1][0] + IDLE_S:
                points += [(points[-1][0], 0), (period.began, 0)]
            points += zip(np.linspace(period.began, period.ended, len(period.running)), period.running, strict=True)
        times, samples = np.array([*points, (periods[-1].ended, 0)], float).T
        style = {"color": COLOURS[number % len(COLOURS)], "width": 1.6}
        trace = {"type": "scatter", "mode": "lines", "name": f"replica {number}", "line": style}
        traces.append(trace | {"x": _listed(times - start), "y": _listed(samples), "showlegend": number < len(COLOURS)})
    caption = (
        "In the last step. A flat top is a queue, a long thin end is the tail, and a line that ends early is idle."
    )
    yield Chart("Running samples", caption, "samples", traces, {"rangemode": "tozero"}, x_unit="seconds of generation")


def _heat_map(steps: Steps) -> Chart:
    """Plot each rank's working time in each step, against the median of its role."""
    title = "Ranks by step"
    if steps.ranks is None:
        return Chart(title, "Only a run record has each rank's time: start the job with `rlpatch run`.")
    work, processes = steps.ranks.work(phases.COMPUTE), steps.ranks.processes
    most = min(MOST_HEAT_COLUMNS, max(MOST_HEAT_CELLS // len(processes), 1))
    work = _thinned(work, most)
    roles, above = np.array([process.role if process.position else "" for process in processes]), work.copy()
    for role in set(roles):
        role_median = np.array([median(row) for row in work[:, roles == role]])
        above[:, roles == role] = 100 * (work[:, roles == role] / role_median[:, None] - 1)
    several_roles = len(set(roles)) > 1
    labels = [_text(f"{process.role if several_roles else 'rank'} {process.rank}") for process in processes]
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({place})" for place, label in enumerate(labels)]
    reach = float(np.clip(np.nanmax(abs(above), initial=0), 20, 50))
    trace = {
        "type": "heatmap",
        "x": _listed(_thinned(steps.number.astype(float), most).round(), 15),
        "y": labels,
        "z": [_listed(row.round()) for row in above.T],
        "zmin": -reach,
        "zmax": reach,
        "colorscale": [[0, COLOURS[0]], [0.5, "#f7f7f7"], [1, RED]],
        "colorbar": {"ticksuffix": "%", "thickness": 12, "outlinewidth": 0},
        "hovertemplate": "%{y}, step %{x}: %{z:+}%<extra></extra>",
    }
    caption = "Each rank's working time against the median of its role in that step. The others wait for the red ones."
    axis = {"type": "category", "autorange": "reversed", "nticks": 16, "showgrid": False}
    height = max(min(28 * len(processes), 430), min(len(processes), 1024))  # a pixel at least for each rank
    return Chart(title, caption, "", [trace], axis, 90 + height)


def _memory(steps: Steps) -> Chart:
    columns = {label: steps.memory[kind] for kind, label in MEMORY.items() if kind in steps.memory}
    if steps.ranks and any(steps.ranks.fullest):
        columns["fullest pass"] = np.array(
            [event.figures["peak"] if event else np.nan for event in steps.ranks.fullest], float
        )
    traces = [
        _line(steps, column / GIB, name, colour)
        for (name, column), colour in zip(columns.items(), COLOURS, strict=False)
    ]
    caption = "The highest figure of any rank." if traces else "The log has no memory figures."
    return Chart("Memory", caption, "GiB", traces, {"rangemode": "tozero"}, wide=False)


def _lengths(steps: Steps) -> Chart:
    names: list[str] = [name for name in ("response_length", "prompt_length") if name in steps.figures]
    caption = "The mean in each step." if names else "In each step."
    names = names or [name for name in ("tokens",) if name in steps.figures]
    traces = [
        _line(steps, steps.figures[name], name.replace("_", " "), colour)
        for name, colour in zip(names, COLOURS, strict=False)
    ]
    return Chart(
        "Lengths",
        caption if traces else "The log has no lengths.",
        "tokens",
        traces,
        {"rangemode": "tozero"},
        wide=False,
    )
