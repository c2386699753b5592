"""A hang that the job named, as the commands read it from the record and from the console log."""

import json
from dataclasses import replace

import pytest

from rlpatch.telemetry import saved
from rlpatch.telemetry.hangs import text
from rlpatch.telemetry.hangs.hang import Group, Hang
from rlpatch.tools.cli import main
from tests.unit.tools.diagnose.simulated import record, verl_log
from tests.unit.tools.diagnose.test_crashes import NO_ROOM, UPDATE, WATCHDOG, death
from tests.unit.tools.diagnose.test_endings import STEPS, time_limit

FROZEN = Group("actor", (5,), 1, "stopped", "backward", "node-0", 105)
WAITING = Group("actor", (0, 1, 2, 3, 4, 6), 6, "waiting", "grad_sync", "node-0", 100, ("ddp:9 in <finish>",))
DRIVER = Group("driver", (), 1, "working", "update_actor", "head", 7, ("trainer:3 in fit",))
HANG = Hang(190, 9, 60, (FROZEN, WAITING, DRIVER))
OVER = json.dumps({"kind": "hang_over", "began": 0, "ended": 400}) + "\n"
RESTART = "rlpatch: recording to run-2.jsonl\n"


def logged(warning):
    """Return the warning as Ray forwards it, with an engine's lines in between."""
    lines = f"rlpatch: warning: {warning}".split("\n")
    return "".join(f"\x1b[36m(Collector pid=3)\x1b[0m {line}\n(vLLM pid=4) 0 requests running\n" for line in lines)


def recorded(hang):
    return record(9) + json.dumps(hang.as_entry(1.8e9)) + "\n"


LOG = STEPS + logged(text.warning(HANG))


def crashes(diagnosis):
    return [finding for finding in diagnosis["findings"] if finding["kind"] == "crash"]


@pytest.mark.parametrize("piece", [saved.PIECE, 4096])
def test_the_log_and_the_record_give_the_same_finding(diagnosed, monkeypatch, piece):
    monkeypatch.setattr(saved, "PIECE", piece)
    (crash,), from_record = crashes(diagnosed(LOG)), diagnosed(recorded(HANG))
    assert ([crash], from_record["unused_lines"]) == (crashes(from_record), 0)
    assert (crash["cause"], crash["rank"], crash["phase"]) == ("hang", 5, "backward")
    assert "actor ranks 0-4, 6 (6): waiting in grad_sync" in crash["message"]
    assert "--pid 105" in crash["fix"]


def test_a_log_needs_no_step(diagnosed):
    (crash,) = crashes(diagnosed(logged(text.warning(replace(HANG, after_step=None, usual_s=None)))))
    assert "before its first step" in crash["message"]


def test_a_log_that_lists_only_some_ranks_keeps_their_number(diagnosed):
    scattered = replace(WAITING, ranks=tuple(range(0, 1000, 2)), count=500)
    (crash,) = crashes(diagnosed(STEPS + logged(text.warning(replace(HANG, groups=(scattered,))))))
    assert "actor ranks 0, 2, 4, 6, 8, 10, ... (500): waiting" in crash["message"]
    assert "rank" not in crash  # none differs from the others


@pytest.mark.parametrize(
    "content",
    [LOG + logged(text.recovery(400)), LOG + "Final validation metrics: None\n", recorded(HANG) + OVER],
    ids=["taken back", "finished", "record"],
)
def test_a_hang_that_ended_is_a_note(diagnosed, content):
    diagnosis = diagnosed(content)
    (note,) = (finding for finding in diagnosis["findings"] if finding["kind"] == "hang")
    assert (crashes(diagnosis), note["fault"], note["rank"]) == ([], False, 5)


def test_a_restart_does_not_take_it_back(diagnosed):
    later = RESTART + verl_log([{"timing_s/step": 60}] * 3, 10, pid=8) + "Final validation metrics: None\n"
    assert [crash["rank"] for crash in crashes(diagnosed(LOG + later))] == [5]


@pytest.mark.parametrize(("ending", "quote"), [(time_limit(330), "TIME LIMIT"), (f"{WATCHDOG}\n", "Watchdog caught")])
def test_what_ended_the_hung_job_is_quoted_and_not_blamed(diagnosed, ending, quote):
    (crash,) = crashes(diagnosed(LOG + ending))
    assert (crash["cause"], crash["rank"]) == ("hang", 5)
    assert quote in crash["message"]


def test_a_later_start_that_dies_has_its_own_crash(diagnosed):
    found = crashes(diagnosed(logged(text.warning(HANG)) + RESTART + f"{WATCHDOG}\n"))
    assert {crash["cause"] for crash in found} == {"collective_timeout", "hang"}


def test_an_error_with_a_cause_of_its_own_is_still_blamed(diagnosed):
    assert {crash["cause"] for crash in crashes(diagnosed(LOG + death(UPDATE, NO_ROOM)))} == {"device_memory", "hang"}


@pytest.mark.parametrize("damage", [{"groups": [{}]}, {"groups": 3}, {"after_step": "x"}, {"began": None}])
def test_a_damaged_entry_is_skipped(diagnosed, damage):
    diagnosis = diagnosed(record(9) + json.dumps(HANG.as_entry(0) | damage) + "\n")
    assert (crashes(diagnosis), diagnosis["unused_lines"]) == ([], 1)


def test_diagnose_top_and_the_report_show_the_stacks(tmp_path, capsys):
    (file := tmp_path / "run-1-a.jsonl").write_text(recorded(HANG))

    def output(*command):
        main([*command, str(file)])
        return capsys.readouterr().out

    assert output("diagnose").startswith("Verdict: Hung. The job hung after step 9.")
    assert "ddp:9 in <finish>" in output("diagnose")
    assert "actor rank 5: not reporting" in output("top", "--once")
    output("report", "-o", "report.html")
    assert "ddp:9 in &lt;finish&gt;" in (tmp_path / "report.html").read_text()

    file.write_text(recorded(HANG) + OVER)
    assert "not reporting" not in output("top", "--once")
