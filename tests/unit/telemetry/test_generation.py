"""From an engine's decode steps to the record's events, and from those to what bound generation."""

import json
import os
import subprocess
import sys
import time

import pytest

import rlpatch
from rlpatch.bootstrap import session, workers
from rlpatch.seams import DecodeStep
from rlpatch.telemetry import recorder
from rlpatch.telemetry.generation.figures import BOUNDS, replica_figures, step_figures
from rlpatch.telemetry.generation.inbox import Inbox
from rlpatch.telemetry.generation.periods import CURVE_POINTS, Periods
from rlpatch.telemetry.record import find_record, read_record
from rlpatch.telemetry.run import Event

USUAL = DecodeStep(0, "policy", 0, 64, 64, 0, False, 0.3, 0, 0, 0, 256, False)


def readings(*stretches, began=100.0, **fields):
    """Return the steps of some stretches, each a number of steps, their seconds, and how they differ from `USUAL`."""
    steps, now = [], began
    for count, seconds, changed in stretches:
        for _ in range(count):
            now += seconds
            steps.append(USUAL._replace(ended=now, sampled=changed.get("running", 64), **fields | changed))
    return [*steps[:-1], steps[-1]._replace(is_drained=True)]


def entries_of(*replicas):
    return [
        entry | {"process": f"server-{number}"}
        for number, steps in enumerate(replicas)
        for entry in Periods().entries(steps, steps[-1].ended + 60)
    ]


def events_of(*replicas):
    return list(map(Event.of, entries_of(*replicas)))


FULL = (100, 0.01, {})
BOUND_BY = {
    "cache": [readings((300, 0.01, {"waiting": 90, "cache": 0.98, "preempted": 1}), FULL)],
    "sample_limit": [readings((300, 0.01, {"waiting": 90}), FULL, sample_limit=64)],
    "batched_tokens": [readings(*((1, 0.05, {"running": 64 + n, "waiting": 60 - n}) for n in range(60)), FULL)],
    "host": [readings((300, 0.024, {}), (50, 0.023, {"running": 3}), is_eager=True)],
    "tail": [readings(FULL, (600, 0.005, {"running": 3}))],
    "uneven": [readings(FULL), readings((400, 0.01, {}))],
}


@pytest.mark.parametrize("bound", BOUNDS)
def test_each_bound_is_told_from_the_others(bound):
    figures = step_figures(events_of(*BOUND_BY[bound]))
    shares = {name: figures[f"{name}_share"] for name in BOUNDS}
    assert shares.pop(bound) > 0.35
    assert max(shares.values()) < 0.15


def test_a_full_engine_has_no_bound_and_an_eager_one_only_if_an_empty_batch_is_no_quicker():
    for steps in (readings(FULL), readings((300, 0.02, {}), (20, 0.005, {"running": 3}), is_eager=True)):
        figures = step_figures(events_of(steps))
        assert max(figures[f"{name}_share"] for name in BOUNDS) < 0.03


def test_a_replicas_figures_are_counted_exactly_across_long_periods_and_idle_ones():
    first = readings(
        (4000, 0.02, {"waiting": 8, "cache": 0.9, "drafted": 3, "accepted": 1}), (1, 0.02, {"preempted": 2})
    )
    later = readings((101, 0.01, {"running": 16}), began=500.0)
    events = events_of([*first, *later], readings((2001, 0.02, {})))
    assert [len(event.running) for event in events] == [CURVE_POINTS] * 6
    busiest, other = replica_figures(events).values()
    assert (busiest["decode_steps"], busiest["preemptions"], busiest["drafted"], busiest["accepted"]) == (
        4102,
        2,
        12000,
        4000,
    )
    assert (busiest["running_max"], busiest["waiting_max"], busiest["samples_max"], busiest["cache_max"]) == (
        64,
        8,
        72,
        0.9,
    )
    assert (busiest["seconds"], busiest["idle_s"], other["idle_s"]) == pytest.approx((81, 0, 41), abs=0.01)
    assert busiest["running_mean"] == pytest.approx((80 * 64 + 16) / 81, abs=0.01)
    assert step_figures(events)["decode_steps"] == 4102


def test_an_engine_that_drains_all_the_time_does_not_flood_the_record():
    periods, steps = Periods(), [USUAL._replace(ended=100 + 0.01 * n, is_drained=n % 3 == 0) for n in range(1000)]
    entries = [entry for step in steps for entry in periods.entries([step], step.ended)]
    assert len(entries) <= 21
    assert sum(entry["figures"]["decode_steps"] for entry in entries + periods.entries([], 200)) == 1000


def test_a_reward_models_engine_is_not_taken_for_an_idle_replica():
    figures = step_figures(events_of(readings(FULL), readings((5, 0.01, {}), model="judge", began=105.0)))
    assert (figures["replicas"], figures["uneven_share"]) == (1, pytest.approx(0, abs=0.01))


SCHEDULER = f"""
from rlpatch.seams import DecodeStep
from rlpatch.telemetry.generation.inbox import Inbox

inbox = Inbox()
for step in range(COUNT):
    assert not inbox.put(DecodeStep(*{tuple(USUAL)})._replace(ended=step))
"""


def test_a_spawned_scheduler_reaches_its_server_and_never_waits_for_it():
    inbox = Inbox()
    with inbox.open_to_children():
        subprocess.run([sys.executable, "-c", SCHEDULER.replace("COUNT", "50")], check=True)
        assert inbox.take() == [USUAL._replace(ended=step) for step in range(50)]
        subprocess.run([sys.executable, "-c", SCHEDULER.replace("COUNT", "30_000")], check=True, timeout=60)
    assert 500 < len(inbox.take()) < 30_000
    assert inbox.put(USUAL)


def test_timing_alone_is_applied_in_a_process_that_a_patched_server_spawns(monkeypatch):
    rlpatch.apply()
    job = {"version": rlpatch.__version__, "settings": session.current().settings.as_dict(), "warned": []}
    monkeypatch.setenv(workers.JOB_VARIABLE, json.dumps(job))
    source = "import sys; print(*(name for name in sys.modules['rlpatch.core.hook'].running))"
    before = dict(os.environ)
    with workers.spawn_engine(None):
        assert subprocess.check_output([sys.executable, "-c", source], text=True).split() == ["timing", "bootstrap"]
    assert os.environ == before


def test_decode_steps_reach_the_record(tmp_path):
    rlpatch.apply(dir=tmp_path)
    for step in readings(FULL, began=time.time() - 2):
        recorder.current().decode_step(step)
    rlpatch.undo()
    events = [event for event in read_record(find_record(tmp_path)).events if event.name == "generation"]
    assert step_figures(events)["decode_steps"] == 100
