import json
import re
import sys

import pytest

from rlpatch.tools.cli import main
from tests.unit.telemetry.test_record import FORMAT_1, Job, process


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --disable timming -- true", "did you mean 'timing'"),
        ("run --set timing.loger=0 -- true", "did you mean 'timing.logger'"),
        ("run --set timing.wait_s=soon -- true", "must be a number"),
        ("run --set timing -- true", "needs a value"),
        ("run --disabel timing -- true", "did you mean '--disable'"),
        ("run --log . -- true", "cannot write the log"),
        ("run", "no command"),
        ("run --log ~no-such-user/job.log -- true", "no home folder for '~no-such-user'"),
        ("run --dir ~no-such-user/runs -- true", "no home folder"),
        (f"trace {FORMAT_1} -o ~no-such-user/trace.json", "no home folder"),
        (f"report {FORMAT_1} -o ~no-such-user/report.html", "no home folder"),
        ("recipe data gsm8k --to ~no-such-user/data", "no home folder"),
        ("recipe data gsm8k --from ~no-such-user/data", "no home folder"),
        ("demo --dir ~no-such-user/runs", "no home folder"),
        (f"trace {FORMAT_1} -o {'long' * 100}", "File name too long"),
        ("statsu", "did you mean 'status'"),
        ("status nowhere", "does not exist"),
        ("status .", "holds no run record"),
        ("demo --trainer skyrl", "needs skyrl, which is not installed"),
        ("demo --trainer vrel", "did you mean 'verl'"),
        ("demo --steps x", "invalid int"),
        ("demo --steps 0", "at least 1"),
    ],
)
def test_a_mistake_is_one_clear_line(capsys, arguments, message):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_an_unset_variable_in_place_of_the_command_is_named(capsys):
    assert main(["run", "--", "", "train.py"]) == 2
    assert "name is empty" in capsys.readouterr().err


def test_a_file_whose_name_starts_with_a_tilde_is_only_a_file(tmp_path):
    assert main(["trace", str(FORMAT_1), "-o", "~draft.json"]) == 0
    assert (tmp_path / "~draft.json").exists()


@pytest.mark.parametrize(
    "arguments", ["status", "diagnose", "top", f"trace {FORMAT_1}", f"report {FORMAT_1}", "check a.sh", "demo"]
)
def test_a_deleted_working_folder_is_one_line(capsys, tmp_path, monkeypatch, arguments):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert main(arguments.split()) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (f"status {FORMAT_1} >&-", 0, ""),
        (f"top {FORMAT_1} >&-", 0, ""),
        ("status nowhere 2>&-", 2, ""),
        ("status nowhere 2>/dev/full", 2, ""),
        ("diagnose - <&-", 2, "standard input is empty"),
        ("check - <&-", 2, "error: -: "),
        ("recipe list >/dev/full", 2, "No space left on device"),
        (f"status {FORMAT_1} >/dev/full", 2, "No space left on device"),
    ],
)
def test_a_closed_or_full_stream_gives_no_traceback(shell, line, status, message):
    done = shell.run("sh", "-c", f'"$0" -m rlpatch {line}', sys.executable, status=status)
    assert (done.stdout, done.stderr.count("\n")) == ("", bool(message))
    assert message in done.stderr


def test_status_shows_patches_and_ranks(capsys):
    assert main(["status", str(FORMAT_1)]) == 0
    out = capsys.readouterr().out
    assert re.search(r"autograd_leak +applied", out)
    assert re.search(r"backward +0\.\d{3} +0\.\d{3}", out)
    assert re.search(r"driver 0 .* rollout \d", out)


def test_status_lists_many_ranks_and_keeps_users_text_as_text(capsys, tmp_path):
    job = Job(tmp_path)
    name = "[/bold]\x1b[2J:smile:"
    job.send(*(process(str(rank), rank) for rank in range(2, 9)))
    job.send({"kind": "work", "process": "a", "began": 0, "ended": 1, "timers": {name: 1.0}})
    job.send({"kind": "process", "process": "a", "patches": {"idle": {"state": "applied", "calls": 0}}})
    assert main(["status", "."]) == 0
    out = capsys.readouterr().out
    assert "[/bold]\\x1b[2J:smile:" in out
    assert "actor 8" in out
    assert "applied, never called" in out


def test_doctor_reports_versions_forecasts_and_checks(shell):
    report = json.loads(shell.rlpatch("doctor", "--json", RLPATCH_TIMING="0").stdout)
    assert (report["packages"]["verl"], report["packages"]["skyrl"]) == ("0.9.1", None)
    assert (report["patches"]["autograd_leak"]["state"], report["patches"]["timing"]["state"]) == (
        "applied",
        "disabled",
    )
    assert report["checks"]["leaked hooks"]["result"] == "passed"


def test_doctor_calls_no_patch_applied_to_a_job_that_it_has_not_seen(capsys, monkeypatch):
    monkeypatch.setattr("rlpatch.tools.cli.self_checks.run_all", lambda **_: {})
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert (" ready " in out, "applied" in out) == (True, False)


def test_doctor_and_demo_name_a_missing_trainer(capsys, monkeypatch):
    for command in ("doctor", "demo"):
        monkeypatch.setattr(f"rlpatch.tools.cli.{command}.find_release", lambda _: None)
    assert (main(["doctor"]), main(["demo"])) == (0, 2)
    out, err = capsys.readouterr()
    assert "No trainer is installed" in out
    assert "needs verl, which is not installed" in err
