"""The detectors inside the collector. tests/integration/ray has them in a real actor."""

import threading
import time

import pytest

from rlpatch.telemetry.collector import Collector, Delivery
from rlpatch.telemetry.record import read_record
from rlpatch.telemetry.rows import Destination
from rlpatch.tools.diagnose import live, verdict
from tests.unit.tools.diagnose.simulated import logged_rows, record_rows


@pytest.fixture
def warnings_in(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(live, "IDLE_TIMES", 0)

    def warnings_in(steps, change=None, rows=None):
        destination = Destination(str(tmp_path), "run-1-a", {})
        collector, said = Collector(destination, live.Watcher), []
        for row in list(rows or record_rows(steps, change=change))[1:]:
            collector.receive(Delivery(collector._host, time.time(), [row]))
            for thread in threading.enumerate():
                if thread.name == "rlpatch-diagnose":
                    thread.join()
            said += [(row["step"], line) for line in capsys.readouterr().err.splitlines()]
        assert len(read_record(destination.path).steps) == steps
        return said

    return warnings_in


def test_a_fault_is_reported_once_after_two_checks(warnings_in):
    ((step, line),) = warnings_in(80, lambda _, rank: rank == 1 and {"slower": 1.5})
    assert step == 31
    assert line.startswith("rlpatch: warning: straggler: Rank 1 on node-0")
    assert "run-1-a.jsonl" in line


def test_a_creep_is_reported_while_there_is_time_to_act(warnings_in):
    ((step, line),) = warnings_in(100, lambda step, _: {"slower": 1 + step / 400})
    assert step <= 51
    assert "creep: backward grows" in line


def test_a_run_without_a_gradient_is_reported(warnings_in):
    ((_, line),) = warnings_in(45, rows=logged_rows(45, lambda _: {"actor/grad_norm": 0.0}))
    assert line.startswith("rlpatch: warning: no_gradient: ")


@pytest.mark.parametrize(("skipped", "warnings"), [(0, 1), (12_000, 0)])
def test_an_update_that_skip_shortened_brings_no_warning_about_log_probs(warnings_in, skipped, warnings):
    rows = logged_rows(45, phases=lambda _: {"old_log_prob": 12.0}, counts={"skipped_tokens": skipped})
    assert sum("slow_log_probs" in line for _, line in warnings_in(45, rows=rows)) == warnings


def test_a_healthy_run_gets_no_warning(warnings_in):
    assert warnings_in(150) == []


def test_the_history_is_bounded(warnings_in, monkeypatch):
    judged, diagnose = [], verdict.diagnose
    monkeypatch.setattr(live, "MOST_STEPS", 25)
    monkeypatch.setattr(verdict, "diagnose", lambda steps: judged.append(len(steps)) or diagnose(steps))
    warnings_in(55)
    assert judged == [20, 25, 25, 25]


@pytest.mark.parametrize(
    "broken", ["rlpatch.tools.diagnose.verdict.diagnose", "rlpatch.tools.diagnose.live.PackedStep"]
)
def test_a_bug_in_a_detector_costs_one_warning_and_no_rows(warnings_in, monkeypatch, broken):
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    ((_, line),) = warnings_in(50)
    assert "live diagnosis has stopped" in line
