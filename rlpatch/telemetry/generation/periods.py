"""Add up a replica's decode steps into one `generation` event for each period in which it was busy."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from rlpatch.seams import DecodeStep
from rlpatch.telemetry.rows import Row

EVENT = "generation"
# Why a step held no more samples: three reasons for a queue, and two states without one.
STATES = ("cache", "sample_limit", "batched_tokens", "tail", "steady")
IDLE_S = 0.5  # without a sample; this ends a period
LONGEST_STEP_S = 10.0  # after a longer silence, the engine must have been paused
LONGEST_PERIOD_S = 30.0
CURVE_POINTS = 24
FULL_CACHE = 0.8
TAIL = 0.25  # of the most samples that ran at once


class Periods:
    """The busy periods of the replicas that this process serves."""

    def __init__(self) -> None:
        self._replicas: dict[int, _Replica] = defaultdict(_Replica)

    def entries(self, readings: Iterable[DecodeStep], now: float) -> list[Row]:
        """Add the readings, and return an entry for each period that is over at the Unix time `now`."""
        entries = []
        for reading in readings:
            replica = self._replicas[reading.engine]
            entries += replica.ended_by(reading.ended)
            replica.add(reading)
        return entries + [entry for replica in self._replicas.values() for entry in replica.ended_by(now)]


class _Replica:
    """One replica's readings since its last entry."""

    def __init__(self) -> None:
        self._readings: list[DecodeStep] = []
        self._figures: dict[str, float] = defaultdict(float)
        self._last: DecodeStep | None = None
        self._began = self._taken_at = 0.0
        self._most_running = 0  # since it was last idle

    def add(self, reading: DecodeStep) -> None:
        last, figures = self._last, self._figures
        seconds = max(reading.ended - last.ended, 0) if last and not last.is_drained else 0.0
        if not self._readings:
            self._began = reading.ended - seconds
        self._most_running = max(self._most_running, reading.running)
        state = self._state_of(reading, last or reading)
        figures[f"{state}_s"] += seconds
        figures["decode_steps"] += reading.sampled > 0
        figures["tail_steps"] += reading.sampled > 0 and state == "tail"
        figures["running_s"] += seconds * reading.running
        figures["waiting_s"] += seconds * reading.waiting
        self._readings.append(reading)
        self._last = reading

    def _state_of(self, reading: DecodeStep, last: DecodeStep) -> str:
        if not reading.waiting:
            return "tail" if reading.running <= TAIL * self._most_running else "steady"
        if max(reading.running, last.running) >= reading.sample_limit:
            return "sample_limit"
        is_prefilling = reading.running > max(last.running, reading.sampled) or reading.waiting < last.waiting
        is_prefilling = is_prefilling or not reading.sampled
        return "batched_tokens" if is_prefilling and reading.cache < FULL_CACHE else "cache"

    def ended_by(self, now: float) -> list[Row]:
        """Return the period's entry and start another, if it is over by then."""
        if self._last is None:
            return []
        is_idle = now - self._last.ended > (IDLE_S if self._last.is_drained else LONGEST_STEP_S)
        # The entry must arrive before its step ends, but an engine that drains all the time must not flood the record.
        is_due = self._last.is_drained and now - self._taken_at > IDLE_S
        entries = []
        if self._readings and (is_idle or is_due or self._last.ended - self._began > LONGEST_PERIOD_S):
            entries, self._taken_at = [self._take_entry()], now
        if is_idle:
            self._last, self._most_running = None, 0
        return entries

    def _take_entry(self) -> Row:
        readings, figures, last = self._readings, self._figures, self._readings[-1]
        self._readings, self._figures = [], defaultdict(float)
        figures |= {
            "engine": last.engine,
            "sample_limit": last.sample_limit,
            "eager": int(last.is_eager),
            "running_max": max(reading.running for reading in readings),
            "waiting_max": max(reading.waiting for reading in readings),
            "samples_max": max(reading.running + reading.waiting for reading in readings),
            "cache_max": max(reading.cache for reading in readings),
            "preemptions": sum(reading.preempted for reading in readings),
            "drafted": sum(reading.drafted for reading in readings),
            "accepted": sum(reading.accepted for reading in readings),
        }
        interval, ends = (last.ended - self._began) / CURVE_POINTS, [reading.ended for reading in readings]
        moments = (self._began + (point + 0.5) * interval for point in range(CURVE_POINTS))
        return {
            "kind": "event",
            "name": EVENT,
            "label": last.model,
            "began": self._began,
            "ended": last.ended,
            "figures": {name: round(value, 4) for name, value in figures.items() if value},
            "running": [readings[bisect.bisect_left(ends, moment, hi=len(ends) - 1)].running for moment in moments],
        }
