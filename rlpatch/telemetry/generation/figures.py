"""Work out from one training step's `generation` events how each replica spent generation's time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from rlpatch.telemetry.generation.periods import EVENT, STATES
from rlpatch.telemetry.run import Event

METRIC_PREFIX = "rlpatch/generation/"
BOUNDS = ("cache", "sample_limit", "batched_tokens", "host", "tail", "uneven")
HIGHEST = ("running_max", "waiting_max", "samples_max", "cache_max", "sample_limit", "eager")
TOTALS = ("preemptions", "drafted", "accepted")
FLAT = 0.7  # the tail's decode steps take this much of the others' time, or more, if the host sets the pace
Figures = dict[str, float]


def events_by_replica(events: Iterable[Event]) -> dict[str, list[Event]]:
    """Return the policy's `generation` events, in order. Reward and teacher models make fewer decode steps."""
    periods = sorted((event for event in events if event.name == EVENT), key=lambda event: event.began)
    steps_by_model: dict[str, float] = defaultdict(float)
    for event in periods:
        steps_by_model[event.label] += event.figures.get("decode_steps", 0)
    policy, by_replica = max(steps_by_model, key=steps_by_model.__getitem__, default=None), defaultdict(list)
    for event in periods:
        if event.label == policy:
            by_replica[f"{event.process}/{event.figures.get('engine', 0):.0f}"].append(event)
    return dict(sorted(by_replica.items()))


def replica_figures(events: Iterable[Event]) -> dict[str, Figures]:
    """Return each replica's figures for one training step. Its `seconds` are those in which any replica was busy."""
    by_replica = events_by_replica(events)
    seconds = _covered([event for periods in by_replica.values() for event in periods])
    return {replica: _figures(periods, seconds) for replica, periods in by_replica.items() if seconds > 0}


def step_figures(events: Iterable[Event]) -> Figures:
    """Return one training step's figures over all replicas, or nothing if no engine reported."""
    replicas = list(replica_figures(events).values())
    if not replicas:
        return {}
    combine = dict.fromkeys((*HIGHEST, "decode_steps"), max) | dict.fromkeys(TOTALS, sum)
    columns = {name: [replica[name] for replica in replicas] for name in replicas[0]}
    figures = {name: float(combine.get(name, fmean)(column)) for name, column in columns.items()}
    return figures | {"replicas": len(replicas)}


def mean_figures(steps: Iterable[Figures]) -> Figures:
    """Return the mean over the steps that have figures."""
    reported = list(filter(None, steps))
    return {name: fmean(step.get(name, 0) for step in reported) for name in reported[0]} if reported else {}


def _figures(periods: Sequence[Event], seconds: float) -> Figures:
    total = Counter[str]()
    for event in periods:
        total.update(event.figures)
    highest = {name: max(event.figures.get(name, 0) for event in periods) for name in HIGHEST}
    busy_s = sum(total[f"{state}_s"] for state in STATES)
    idle_s = max(seconds - busy_s, 0)

    # Without CUDA graphs the host launches every kernel. It is the limit if a nearly empty batch is no quicker.
    usual_step_s = (busy_s - total["tail_s"]) / max(total["decode_steps"] - total["tail_steps"], 1)
    is_host_bound = highest["eager"] and total["tail_s"] >= FLAT * usual_step_s * total["tail_steps"]
    spent = {name: total[f"{name}_s"] for name in BOUNDS} | {"uneven": idle_s}
    spent |= {"host": total["steady_s"] if is_host_bound else 0}
    return {
        "seconds": seconds,
        "idle_s": idle_s,
        "running_mean": total["running_s"] / (busy_s or 1),
        "waiting_mean": total["waiting_s"] / (busy_s or 1),
        **{name: total[name] for name in ("decode_steps", *TOTALS)},
        **highest,
        **{f"{name}_share": spent_s / seconds for name, spent_s in spent.items()},
    }


def _covered(events: Sequence[Event]) -> float:
    """Return the seconds that lie within any of the events."""
    seconds, reached = 0.0, -float("inf")
    for event in sorted(events, key=lambda event: event.began):
        seconds += max(event.ended - max(event.began, reached), 0)
        reached = max(reached, event.ended)
    return seconds
