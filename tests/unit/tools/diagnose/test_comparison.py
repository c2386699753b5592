"""Two runs compared, a run that diverged, and what a record says was saved."""

import json
import math

import pytest

from rlpatch.tools.cli import main
from rlpatch.tools.diagnose.comparison import compare
from rlpatch.tools.diagnose.readers.any_file import read_steps
from tests.unit.tools.diagnose.browser import opened
from tests.unit.tools.diagnose.simulated import Simulated, record, verl_log
from tests.unit.tools.diagnose.test_report import PLOTTED, in_a_browser, report


def learning(change=lambda step, row: {}, faster=1.0, **options):
    for step, row in enumerate(Simulated(pauses=False, **options).metrics(), 1):
        row |= {name: row[name] / faster for name in row if name.startswith("timing_s/")}
        row |= {"critic/score/mean": step / 200, "actor/pg_loss": -0.01 * (step % 3), "actor/grad_norm": 0.5}
        row["actor/entropy"] = 1 - step / 200
        yield row | change(step, row)


def from_step(first, name, value, last=math.inf):
    return lambda step, _: {name: value} if first <= step <= last else {}


def skyrl_log(rows):
    names = {"timing_s/step": "timing/step", "actor/pg_loss": "policy/policy_loss"}
    shown = ({new: f"{row[old]:.4f}" for old, new in names.items()} for row in rows)
    return "".join(f"INFO Step {step}: \n{row}\n" for step, row in enumerate(shown, 1))


def jsonl(rows):
    return "".join(json.dumps({"step": step, "data": row}) + "\n" for step, row in enumerate(rows, 1))


def csv(rows):
    lines = (f"{step},{row['timing_s/step']},{row['actor/pg_loss']}" for step, row in enumerate(rows, 1))
    return "Step,timing_s/step,actor/pg_loss\n" + "\n".join(lines).replace("nan", "NaN")


def numpy_log(rows):
    return verl_log(rows).replace(":nan", ":np.float64(nan)")


@pytest.mark.parametrize("written", [verl_log, numpy_log, skyrl_log, jsonl, csv])
def test_a_loss_that_is_nan_from_some_step_on_is_a_fault(diagnosed, written):
    assert "diverged" not in [finding["kind"] for finding in diagnosed(written(learning()))["findings"]]
    result = diagnosed(written(learning(from_step(60, "actor/pg_loss", math.nan))))
    first = result["findings"][0]
    assert (result["verdict"], first["kind"], first["evidence"]["step"]) == ("faults", "diverged", 60)
    assert first["cost"]["share"] == pytest.approx(0.41, abs=0.02)


def test_a_record_keeps_which_figures_were_not_finite(diagnosed):
    rows = [json.loads(line) for line in record(30).splitlines()]
    for row in (entry for entry in rows if entry["kind"] == "step"):
        row.update({"not_finite": ["actor/grad_norm"]} if row["step"] > 20 else {"metrics": {"actor/grad_norm": 1}})
    (found,) = [
        finding for finding in diagnosed("\n".join(map(json.dumps, rows)))["findings"] if finding["kind"] == "diverged"
    ]
    assert found["message"] == "The gradient norm is NaN or infinite from step 21 to the end."


@pytest.mark.parametrize(
    ("change", "is_fault"),
    [
        (from_step(80, "actor/grad_norm", 900.0), True),
        (from_step(40, "actor/grad_norm", math.inf, last=41), False),
        (from_step(80, "actor/grad_norm", 900.0, last=82), None),
        (from_step(80, "actor/grad_norm", 9.0), None),
    ],
    ids=["blown up", "an overflow", "a spike", "a rise"],
)
def test_only_a_gradient_that_stays_lost_is_a_fault(diagnosed, change, is_fault):
    found = [
        finding["fault"]
        for finding in diagnosed(verl_log(learning(change)))["findings"]
        if finding["kind"] == "diverged"
    ]
    assert found == ([] if is_fault is None else [is_fault])


def compared(folder, first, second):
    (folder / "a").write_text(verl_log(first))
    (folder / "b").write_text(verl_log(second))
    return compare(read_steps(folder / "a"), read_steps(folder / "b"))


def test_the_interval_holds_the_true_saving_about_as_often_as_it_says(tmp_path):
    """Both runs cost the same, but their lengths and their noise wander apart."""
    pairs = ((learning(seed=2 * seed, steps=30), learning(seed=2 * seed + 1, steps=30)) for seed in range(100))
    savings = [compared(tmp_path, *pair)["saved"] for pair in pairs]
    assert 90 <= sum(saving["low_s"] < 0 < saving["high_s"] for saving in savings) < 100


def test_the_terminal_and_json_give_the_saving_or_decline(tmp_path, capsys):
    compared(tmp_path, learning(), learning(faster=2, seed=1))
    assert main(["report", "a", "b", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["comparison"]
    assert found["saved"]["share"] == pytest.approx(0.5, abs=0.02)
    assert 0 < found["saved"]["low_s"] < found["saved"]["seconds"] < found["saved"]["high_s"]
    assert found["learning"]["reward"] == pytest.approx([0.4775] * 2)
    main(["report", "a", "b"])
    assert "Over 99 steps, b saved" in capsys.readouterr().out
    compared(tmp_path, learning(), learning(faster=2, steps=6))
    main(["report", "a", "b"])
    assert "No saving is given: that needs 8 timed steps" in capsys.readouterr().out


def with_gains(steps=10):
    """Each of four ranks says that, in each step, prefix saved 3 s and planning took 0.1 s of stock's 9 s."""
    rows = [json.loads(line) for line in record(steps, ranks=4).splitlines()]
    for row in rows:
        if "backward" in row.get("phases", ()):
            row["phases"] |= {"forward": 1, "backward": 2}
            row["counts"] |= {"saved_prefix_us": 3e6, "saved_rlpatch_us": -1e5, "stock_training_us": 9e6}
        elif row["kind"] == "step":
            row["metrics"] = {"rlpatch/imbalance/before": 1.5, "rlpatch/imbalance/after": 1.25}
            row["metrics"]["rlpatch/skipped/old_log_prob_tokens"] = 0.5
    first = next(row for row in rows if row["kind"] == "step")
    event = {"kind": "event", "process": first["process"], "name": "verify", "label": "differs <b>x"}
    event |= {"began": first["ended"] - 0.5, "ended": first["ended"] - 0.25}
    event["figures"] = {"gap": 0.3, "noise": 0.01, "stock_s": 12, "patched_s": 4}
    return "\n".join(map(json.dumps, [*rows, event])) + "\n"


def test_status_and_the_report_add_the_savings_up_alike(tmp_path, capsys):
    (tmp_path / "run").write_text(with_gains())
    main(["status", "run", "--json"])
    status = json.loads(capsys.readouterr().out)
    seconds = {name: saving["seconds"] for name, saving in status["saved"].items()}
    assert seconds == pytest.approx({"prefix": 30, "balance": 18, "skip": 15, "rlpatch": -1, "verify": -0.25})
    assert status["saved"]["prefix"] == {"seconds": 30, "gpu_hours": pytest.approx(30 * 4 / 3600), "basis": "estimated"}
    assert status["saved"]["rlpatch"]["basis"] == "measured"
    assert status["verify"] == {
        "verdict": "differs",
        "gap": 0.3,
        "noise": 0.01,
        "stock_s": 12,
        "patched_s": 4,
        "patches": ["<b>x"],
    }
    main(["report", "run", "--json"])
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert {name: saving["seconds"] for name, saving in run["saved"].items()} == pytest.approx(seconds)
    assert run["verify"] == status["verify"]


@in_a_browser
def test_the_page_shows_what_was_saved_and_what_verify_found(tmp_path):
    with opened(report(tmp_path, with_gains())) as page:
        assert "verify: differs" in page.inner_text(".verify")
        assert "It turned off <b>x." in page.inner_text(".verify")
        assert "prefix\t30 s\t0.03\testimated" in page.inner_text(".saved")
        assert "rlpatch's own planning\t-1 s\t-0.00\tmeasured" in page.inner_text(".saved")
        assert "in all\t61.8 s" in page.inner_text(".saved")


@in_a_browser
def test_the_page_draws_what_two_runs_learned(tmp_path):
    broken = learning(from_step(60, "actor/pg_loss", math.nan), faster=2)
    with opened(report(tmp_path, verl_log(learning()), verl_log(broken))) as page:
        assert "Over 99 steps, b saved" in page.inner_text("#saving")
        assert page.locator(".verdict").all_inner_texts() == ["Healthy", "1 fault"]
        lengths = {
            title: [len(line["x"]) for line in page.evaluate(PLOTTED, title)]
            for title in ("Reward", "Loss", "Gradient norm", "Entropy")
        }
        assert lengths == {"Reward": [100, 100], "Loss": [100, 59], "Gradient norm": [100, 100], "Entropy": [100, 100]}
        assert "not finite" in page.inner_text(".learning")


def test_the_drivers_partition_saves_only_time_that_grows_with_tokens_in_both_kinds_of_pass(tmp_path, capsys):
    rows = [json.loads(line) for line in with_gains().splitlines()]
    for row in rows:
        if "stock_training_us" in row.get("counts", ()):
            row["counts"] |= {"training_work_us": 5e6, "log_prob_work_us": 2e6}
        elif row["kind"] == "step":
            row["metrics"] |= {"rlpatch/imbalance/log_probs_before": 1.1, "rlpatch/imbalance/log_probs_after": 1.0}
    (tmp_path / "run").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    main(["status", "run", "--json"])
    saved = json.loads(capsys.readouterr().out)["saved"]
    assert saved["balance"]["seconds"] == pytest.approx(10 * (5 * 0.2 + 2 * 0.1))
    assert saved.keys() == {"prefix", "balance", "skip", "rlpatch", "verify"}
