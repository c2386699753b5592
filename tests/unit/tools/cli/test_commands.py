import itertools
import json
import re
import sys

import pytest

from rlpatch.tools.cli import main
from tests.unit.telemetry.test_record import FORMAT_1, Job, process, step, work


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
        ("rehearse train.sh --headroom 0.5", "at which stock just fits"),
        ("rehearse train.sh --headroom nan", "at which stock just fits"),
    ],
)
def test_a_mistake_is_one_clear_line(capsys, arguments, message):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("missing", "options", "message"),
    [
        ("vllm", ["--engine", "vllm"], "scripts/environments.py verl-0.9.1+vllm rlpatch rehearse"),
        ("sglang", ["--engine", "sglang"], "scripts/environments.py verl-0.9.1+sglang rlpatch rehearse"),
    ],
)
def test_rehearse_says_how_to_get_a_missing_package(capsys, monkeypatch, tmp_path, missing, options, message):
    monkeypatch.setitem(sys.modules, missing, None)
    (tmp_path / "train.sh").write_text("python3 -m verl.trainer.main_ppo model_engine=megatron\n")
    assert main(["rehearse", str(tmp_path / "train.sh"), "--dir", str(tmp_path / "runs"), *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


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


def status_lines(capsys):
    assert main(["status", "."]) == 0
    return capsys.readouterr().out.splitlines()


def verified(label, began, ended):
    figures = {"gap": 1e-7, "noise": 2e-7, "stock_s": 4, "patched_s": 3}
    event = {"kind": "event", "process": "a", "name": "verify", "label": label, "figures": figures}
    return event | {"began": began, "ended": ended}


@pytest.mark.parametrize(
    ("saved_s", "verify_s", "sentences"),
    [
        (1.5, 8, ["saved an estimated 1 s a step", "verify took 8 s, which 8 such steps will repay."]),
        (1.5, 2, ["saved an estimated 1 s a step", "verify took 2 s, which is already repaid."]),
        (0.25, 8, ["Planning cost an estimated 0.25 s a step more than the patches saved", "verify took 8 s."]),
    ],
)
def test_status_answers_first_and_tells_verifys_cost_from_the_saving(capsys, tmp_path, saved_s, verify_s, sentences):
    job = Job(tmp_path)
    counts = {"counts": {"saved_prefix_us": 1e6 * saved_s, "saved_rlpatch_us": -5e5}}
    job.send(verified("equal", 10, 10 + verify_s))
    for number in (1, 2, 3):
        job.send(*(work(name, 10 * number, 1) | counts for name in "ab"), step(number, 10 * number, 10 * number + 10))
    lines = status_lines(capsys)
    assert (
        lines[0] == "3 steps ended (median 10 s). Patches applied: 1 of 1. verify found the same gradient as stock's."
    )
    assert [sentence for sentence in sentences if sentence not in lines[1]] == []
    assert lines[3] == "What to do:"
    (total,) = (line for line in lines if "in all" in line)
    assert ("negative until the savings have repaid verify" in total) == ("will repay" in lines[1])


def test_status_says_what_to_do_about_trouble_and_never_suggests_forcing_a_patch(capsys, tmp_path):
    patches = {
        "gc": {"state": "failed", "reason": "a bug"},
        "pack": {"state": "not_needed", "unless": "use_dynamic_bsz=True"},
        "overlap": {"state": "unsupported", "cause": "changes_results", "unless": "overlap.force=True"},
    }
    Job(tmp_path).send({"kind": "process", "process": "a", "patches": patches}, verified("differs skip prefix", 0, 1))
    answer, _, _, *advice = itertools.takewhile(lambda line: not line.startswith("verify:"), status_lines(capsys))
    assert answer == "No step has ended. Patches applied: 1 of 4; FAILED: gc. verify found a DIFFERENCE from stock."
    expected = [
        "--disable skip,prefix",
        "gc failed",
        "`use_dynamic_bsz=True`",
        "rlpatch diagnose LOG",
        "rlpatch top",
        "",
    ]
    assert [text for text, line in zip(expected, advice, strict=True) if text not in line] == []


def test_status_of_many_ranks_names_the_slowest_in_each_phase(capsys, tmp_path):
    ranks = [*"ab", *map(str, range(2, 8))]
    job = Job(tmp_path)
    job.send(*(process(name, int(name)) for name in ranks[2:]))
    job.send(*(work(name, 10, 9 if name == "5" else 1) for name in ranks), step(1, 10, 20))
    assert ["backward", "2.000", "1.000", "9.000", "5"] in map(str.split, status_lines(capsys))


@pytest.mark.parametrize("command", ["status", "top", "trace"])
def test_a_log_given_in_place_of_a_record_points_to_diagnose(capsys, tmp_path, command):
    (tmp_path / "job.log").write_text("step:1 - timing_s/step:5\n")
    assert main([command, "job.log"]) == 2
    assert "`rlpatch diagnose` reads it" in capsys.readouterr().err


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
