import importlib.util

import pytest

from rlpatch.tools.cli import main
from tests.unit.telemetry.test_record import FORMAT_1
from tests.unit.tools.diagnose.browser import CHROMIUM, opened
from tests.unit.tools.diagnose.simulated import Simulated, record, verl_log

in_a_browser = pytest.mark.skipif(
    not (CHROMIUM and importlib.util.find_spec("playwright")), reason="needs Chromium and playwright"
)
MARKUP = "<img src=x onerror=alert(1)><b>&amp;%{y}[red]\x1b[2J"
AS_TEXT = MARKUP.replace("\x1b", "\\x1b")
PLOTTED = "title => document.querySelector(`.plot[aria-label='${title}']`).data"


def slow_rank(**options):
    return record(change=lambda _, rank: rank == 2 and {"slower": 1.4}, **options)


def report(folder, *texts, names=("a", "b")):
    for name, text in zip(names, texts, strict=False):
        (folder / name).write_text(text)
    assert main(["report", *names[: len(texts)], "-o", "out/page.html"]) == 0
    return folder / "out/page.html"


@in_a_browser
def test_findings_come_first_and_every_plot_is_drawn_offline(tmp_path):
    patches = {"timing": {"state": "applied", "calls": 9}, "pack": {"state": "applied", "calls": 0}}
    with opened(report(tmp_path, slow_rank(patches=patches))) as page:
        assert page.locator("h3").all_inner_texts() == [
            "Straggler: rank 2, likely a slow device",
            *("Phases over time", "Time per token", "Change at equal tokens", "Ranks by step", "Memory", "Lengths"),
        ]
        assert page.locator(".plot.js-plotly-plot").count() == 6
        assert "of the run" in page.inner_text(".cost")
        (heat,) = page.evaluate(PLOTTED, "Ranks by step")
        assert [round(sum(rank) / 400) for rank in heat["z"]] == [0, 0, 4, 0]
        assert "pack\tapplied, never called" in page.inner_text(".patches")
        page.set_viewport_size({"width": 400, "height": 800})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 400")


@in_a_browser
def test_two_runs_are_compared_and_their_names_stay_text(tmp_path):
    timer = "<script>alert(1)<%{x}[red]"
    creeping, healthy = ([row | {f"timing_s/{timer}": 9.0} for row in Simulated(creep=c).metrics()] for c in (0.5, 0))
    with opened(report(tmp_path, verl_log(creeping), verl_log(healthy), names=(MARKUP, "b"))) as page:
        assert page.locator(".verdict").all_inner_texts() == ["1 fault", "Healthy"]
        change = page.locator("#comparison tr", has_text="update_actor").locator("td").nth(4).inner_text()
        assert float(change.rstrip("%")) == pytest.approx(-20, abs=2)
        assert page.locator("h1").first.inner_text() == AS_TEXT
        assert {AS_TEXT, timer} <= set(page.locator(".legendtext").all_text_contents())
        assert page.locator("main img").count() == 0


def test_the_page_names_and_plots_what_spoils_a_run(tmp_path):
    timers = {"old_log_prob": 90, "update_actor": 60, "save_checkpoint": 100, "step": 250}
    row = {f"timing_s/{name}": seconds for name, seconds in timers.items()}
    steps = verl_log([row | {"actor/grad_norm": 0, "training/rollout_probs_diff_mean": 0.3}] * 6)
    ended = "slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT 2026-05-11T19:30:00 ***\n"
    page = report(tmp_path, f"{steps}Training from scratch\n2026-05-11 08:00:00 ready\n{steps}{ended}").read_text()
    findings = (
        "Crash: hang",
        "Lost progress",
        "No gradient",
        "Rollout mismatch",
        "Slow checkpointing",
        "Slow log-prob pass",
    )
    plots = ("Gradient norm and reward", "Rollout engine against trainer", "Checkpoints")
    assert [title for title in (*findings, *plots) if f"<h3>{title}</h3>" not in page] == []


def test_text_from_a_record_cannot_end_a_script_or_drive_a_terminal(tmp_path, capsys):
    text = slow_rank(patches={"</script>": {"state": "failed", "reason": "</script>"}})
    text = text.replace("node-0", "</script>[bold]\\u001b[2J").replace("weight_sync", "</script>")
    page = report(tmp_path, text).read_text()
    assert page.count("</script>") == report(tmp_path, slow_rank(), names="b").read_text().count("</script>")
    assert "\x1b" not in page
    for command in ("diagnose", "top"):
        main([command, "a"])
        out = capsys.readouterr().out
        assert "</script>[bold]\\x1b[2J" in out
        assert "\x1b" not in out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [FORMAT_1.read_text(), record(0), record(1, ranks=1), "step:1 - timing_s/step:5\n", "step:1 - loss:5\n"],
    ids=["format 1", "no step", "one step", "one line", "no time"],
)
def test_a_run_that_has_hardly_begun_has_a_report(tmp_path, text):
    assert "Cannot tell" in report(tmp_path, text, slow_rank()).read_text()


@pytest.mark.parametrize("command", ["report", "trace"])
def test_no_file_is_lost_to_a_mistake(tmp_path, refused, command):
    (tmp_path / "run").write_text(record(2))
    (tmp_path / "old").write_text("kept")
    (tmp_path / "link").symlink_to("run")
    assert "is the input" in refused(command, "run", "-o", "link")
    assert "cannot write" in refused(command, "run", "-o", "old/page")
    assert "cannot write" in refused(command, "run", "-o", ".")
    refused(command, "old", "-o", "run")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "run": record(2),
        "link": record(2),
        "old": "kept",
    }


def test_the_command_prints_the_saving_and_the_verdicts_before_the_pages_path(tmp_path, capsys):
    report(tmp_path, verl_log(Simulated(creep=0.5).metrics()), verl_log(Simulated().metrics()))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Over 99 steps, b saved")
    assert lines[1:3] == ["a: 1 fault (Creep: update_actor).", "b: healthy over 100 timed steps."]
    assert lines[3].startswith("Open out/page.html in a browser")


def test_it_needs_no_trainer(shell):
    shell.write("log", verl_log(Simulated().metrics()))
    shell.python("""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "ray", "verl", "skyrl", "megatron", "tensorboard"]))
        from rlpatch.tools.cli import main
        sys.exit(main(["diagnose", "log"]) or main(["report", "log"]))
    """)
    assert "Healthy" in (shell.folder / "rlpatch-report.html").read_text()
