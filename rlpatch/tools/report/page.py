"""Render the report: one HTML file with its data, styles and plotly.js inside it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import resources

import jinja2
import numpy as np
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from rlpatch.telemetry.rows import printable
from rlpatch.tools.diagnose import phases
from rlpatch.tools.diagnose.comparison import compare
from rlpatch.tools.diagnose.finding import duration, span
from rlpatch.tools.diagnose.table import Column, Steps, median
from rlpatch.tools.diagnose.verdict import Diagnosis
from rlpatch.tools.report import findings, gains
from rlpatch.tools.report.charts import charts_of, comparison_charts
from rlpatch.tools.report.terminal import is_idle, patch_label
from rlpatch.version import __version__


def render(diagnoses: Sequence[Diagnosis], names: Sequence[str]) -> str:
    """Return the HTML page for one diagnosed run, or for two with their comparison."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_shown
    )
    environment.filters.update(code=_with_code, duration=duration, span=span)
    environment.globals.update(
        words=findings, gains=gains, patch_label=patch_label, is_idle=is_idle, asdict=asdict, version=__version__
    )
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    runs = [
        diagnosis.as_dict()
        | {
            "name": name,
            "charts": charts_of(diagnosis),
            "patches": diagnosis.steps.patches,
            "gains": diagnosis.steps.gains,
            "step_count": len(diagnosis.steps),
        }
        for diagnosis, name in zip(diagnoses, names, strict=True)
    ]
    tables = [diagnosis.steps for diagnosis in diagnoses]
    comparison = None
    if len(runs) == 2 and all(steps.timed for steps in tables):
        comparison = {
            "rows": list(_comparison(*tables)),
            "charts": comparison_charts(tables, names),
            **compare(*tables),
        }
    return template.render(runs=runs, comparison=comparison, plotly=Markup(get_plotlyjs()))


def _shown(value: object) -> object:
    """Escape control characters in whatever text the template prints."""
    return printable(value) if type(value) is str else value


def _with_code(text: str) -> Markup:
    """Return the text as HTML, with what is between backticks as code."""
    parts = printable(text).split("`")
    return Markup("").join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part) for index, part in enumerate(parts)
    )


def _comparison(first: Steps, second: Steps) -> Iterator[dict[str, object]]:
    """Yield a row for the step, each phase and the tokens: both runs' medians after warm-up, and their change."""
    pair = (first, second)
    tokens = [steps.figures.get("tokens") for steps in pair]
    timers = [_timers(steps) for steps in pair]
    rows = {"step": [steps.busy for steps in pair]} | {
        name: [of_run[name] for of_run in timers] for name in timers[0] if name in timers[1]
    }
    step_s = _steady_median(first, first.busy)
    for name, columns in rows.items():
        old, new = (_steady_median(steps, column) for steps, column in zip(pair, columns, strict=True))
        if max(old, new) > 0.01 * step_s:
            per_token = None
            if tokens[0] is not None and tokens[1] is not None:
                with np.errstate(all="ignore"):
                    per_token = _change(
                        _steady_median(first, columns[0] / tokens[0]), _steady_median(second, columns[1] / tokens[1])
                    )
            yield {"name": name, "cells": [duration(old), duration(new)], "changes": [_change(old, new), per_token]}
    if tokens[0] is not None and tokens[1] is not None:
        old, new = _steady_median(first, tokens[0]), _steady_median(second, tokens[1])
        yield {"name": "tokens", "cells": [f"{old:,.0f}", f"{new:,.0f}"], "changes": [_change(old, new), None]}


def _timers(steps: Steps) -> dict[str, Column]:
    """Return a run's phases, with generation called `rollout` as in a record, so that a log compares with one."""
    return {"rollout" if name in phases.ROLLOUT[:3] else name: column for name, column in steps.finest_phases.items()}


def _steady_median(steps: Steps, column: Column) -> float:
    return median(column[steps.steady] if steps.steady.any() else column)


def _change(old: float, new: float) -> float | None:
    return new / old - 1 if old > 0 and math.isfinite(new) else None
