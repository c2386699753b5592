import gzip
import itertools
import json
import os
import pty
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rlpatch.tools.cli import main
from rlpatch.tools.report import top
from rlpatch.tools.report.terminal import console
from rlpatch.tools.report.top import Follower, view
from tests.unit.telemetry.test_record import FORMAT_1
from tests.unit.tools.diagnose.simulated import record


def uneven(steps, ranks=4):
    return record(steps, ranks, change=lambda _, rank: rank == 3 and {"tokens": 8192})


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_top_prints_each_ranks_last_step_into_a_pipe(tmp_path, capsys, save):
    (tmp_path / "run-1-a.jsonl").write_bytes(save(uneven(3).encode()))
    assert main(["top"]) == 0
    out = capsys.readouterr().out
    assert "Step 3 took" in out
    rows = re.findall(r"actor (\d) +node-0 +([\d.]+) +([\d.]+) .* ([\d,]+) +8\.00", out)
    assert [(rank, round(float(work), -1), round(float(wait), -1), tokens) for rank, work, wait, tokens in rows] == [
        *((rank, 10, 10, "4,096") for rank in "012"),
        ("3", 20, 0, "8,192"),
    ]


def test_a_short_screen_shows_silent_ranks_and_then_the_busiest(tmp_path, capsys):
    lines = uneven(1, ranks=64).splitlines(keepends=True)
    (tmp_path / "run").write_text("".join(line for line in lines if '"work", "process": "r40"' not in line))
    follower = Follower(tmp_path / "run")
    follower.catch_up()
    console().print(view(follower, 2, 160))
    assert re.findall(r"actor (\d+) +node", capsys.readouterr().out) == ["40", "3"]


def test_a_narrow_screen_loses_phases_and_keeps_each_rank_on_one_line(tmp_path, capsys):
    (tmp_path / "run").write_text(uneven(1))
    follower = Follower(tmp_path / "run")
    follower.catch_up()
    console().print(view(follower, 4, 72), width=72)
    out = capsys.readouterr().out
    assert re.findall(r"actor (\d) +node-0 .* ago", out) == list("0123")
    assert ("working" in out, "weight_sync" in out) == (True, False)


def test_top_answers_first_and_notices_a_job_that_has_gone_quiet(tmp_path, capsys, monkeypatch):
    (tmp_path / "run").write_text(uneven(3))
    follower = Follower(tmp_path / "run")
    follower.catch_up()

    def lines_after(seconds):
        monkeypatch.setattr(top, "time", SimpleNamespace(time=lambda: follower.steps[-1].ended + seconds))
        console().print(view(follower, 4, 160))
        return capsys.readouterr().out.splitlines()

    running, quiet = lines_after(5), lines_after(1800)
    assert re.fullmatch(
        r"Step 3 took .* s\. The busiest rank, actor 3, worked \d+% above its role's median\.", running[0]
    )
    assert "whether the same rank is always slow" in running[1]
    assert quiet[1].startswith("Nothing has been reported for 30 min")


def test_top_follows_a_growing_record_in_a_terminal(shell):
    whole, file = uneven(3), shell.folder / "run-1-a.jsonl"
    torn = len(uneven(2)) + 30
    file.write_text(whole[:torn])
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "rlpatch", "top", "--interval", "0.05"]
    environment = shell.environment | {"TERM": "xterm", "COLUMNS": "80"}
    job = subprocess.Popen(
        command,
        stdin=terminal,
        stdout=terminal,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)

    def shows(text):
        return any(text in os.read(screen, 1 << 16) for _ in range(1000))

    try:
        assert shows(b"Step 2 took")
        with file.open("a") as growing:
            growing.write(whole[torn:])
        assert shows(b"Step 3 took")
        job.send_signal(signal.SIGINT)
        assert shows(b"\x1b[?25h"), "the cursor is back"
        assert job.wait(30) == 0
    finally:
        job.kill()
        os.close(screen)


def traced(path):
    assert main(["trace", str(path), "-o", "trace.json"]) == 0
    with open("trace.json") as file:
        return json.load(file, parse_constant=pytest.fail)["traceEvents"]


def test_a_trace_of_a_real_record_has_its_ranks_steps_and_seconds():
    events, entries = traced(FORMAT_1), list(map(json.loads, FORMAT_1.read_text().splitlines()))
    names = [event["args"]["name"].partition(" (")[0] for event in events if event["name"] == "process_name"]
    assert {"actor_rollout_ref 0", "actor_rollout_ref 1", "driver 0"} <= set(names)
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["name"] for event in slices if event["name"].startswith("step ")] == ["step 1", "step 2"]
    backward = sum(entry.get("phases", {}).get("backward", 0) for entry in entries)
    assert sum(event["dur"] for event in slices if event["name"] == "backward") == pytest.approx(1e6 * backward, abs=20)
    assert any(event["ph"] == "C" and event["name"] == "host" for event in events)


def test_trace_says_what_it_covers(tmp_path, capsys):
    (tmp_path / "begun").write_text(FORMAT_1.read_text().partition("\n")[0])
    assert traced("begun") == []
    assert "it is empty" in capsys.readouterr().out
    traced(FORMAT_1)
    assert capsys.readouterr().out.startswith("Wrote a timeline of 2 steps in ")


def test_slices_on_a_track_never_overlap(tmp_path, capsys):
    events = {"gc": 2.0, "events": [{"name": "gc", "label": "automatic", "figures": {"collected": 7}}] * 2}
    (tmp_path / "run").write_text(record(3, change=lambda *_: events) + '{"kind": "work", "began": NaN}\n')
    slices = sorted((event for event in traced("run") if event["ph"] == "X"), key=lambda event: event["tid"])
    for _, track in itertools.groupby(slices, lambda event: event["tid"]):
        assert all(
            0 <= earlier["ts"] <= earlier["ts"] + earlier["dur"] <= later["ts"]
            for earlier, later in itertools.pairwise(track)
        )
    assert sum(event["name"] == "gc automatic" and event["args"] == {"collected": 7} for event in slices) == 24
    assert "Skipped 1 damaged" in capsys.readouterr().out
