"""`rlpatch verify` around commands that are no trainer, and the arithmetic of its verdict."""

import json
import sys

import pytest
import torch

from rlpatch.dry_run.reports import ENDED, Report
from rlpatch.dry_run.shadow_files import redirect_writes
from rlpatch.ops.sketch import Sketch
from rlpatch.patches.verify.judging import Difference, Products
from rlpatch.patches.verify.verdict import Verdict


def test_a_command_that_never_trains_is_not_called_equal(shell):
    done = shell.rlpatch("verify", "--json", "--", sys.executable, "-c", "print('hello'); exit(3)", status=2)
    assert json.loads(done.stdout)["verdict"] == "not_run"
    assert "status 3 before its first update" in done.stdout
    assert "hello" in done.stderr


def test_a_difference_exits_with_1_and_names_the_patch(shell):
    verdict = json.dumps({"verdict": "differs", "reason": "far apart", "patches": ["prefix"]})
    shell.write("job.py", f"import time\nprint('(Task pid=1)', {ENDED!r}, {verdict!r})\ntime.sleep(600)")
    done = shell.rlpatch("verify", "--", "job.py", status=1, timeout=100)
    assert done.stdout.splitlines() == [
        "Differs: the patches change the gradients. At fault: prefix.",
        "Check again without that: rlpatch verify --disable prefix -- job.py",
        "Detail: far apart.",
    ]


@pytest.mark.parametrize(("patched_s", "speed"), [(1.0, "ran 2.00 times as fast"), (3.0, "took 1.50 times as long")])
def test_an_equal_verdict_gives_the_answer_then_the_next_command_then_the_figures(shell, patched_s, speed):
    verdict = Verdict("equal", "they are 1e-07 apart", gap=1e-7, noise=2e-7, stock_s=2.0, patched_s=patched_s)
    shell.write("my job.sh", f"echo '{Report(vars(verdict)).as_line()}'")
    output = shell.rlpatch("verify", "--set", "gc.every=5", "--", "my job.sh").stdout
    answer, next_step, detail, meaning = output.splitlines()
    assert answer.startswith("Equal: ")
    assert answer.endswith(f"{speed}.")
    assert next_step == "To train with them: rlpatch run --set gc.every=5 -- 'my job.sh'"
    assert detail == "Detail: they are 1e-07 apart."
    assert "fraction of the unpatched gradient's norm" in meaning


def test_the_verdict_gets_out_though_the_job_silences_logging(shell):
    source = """
        import logging
        from rlpatch.dry_run.reports import end_job

        logging.getLogger("rlpatch").setLevel(logging.CRITICAL)
        logging.disable()
        try:
            end_job({"verdict": "cannot_tell", "reason": "noisy"})
        except Exception:  # as a training loop might, so that no traceback repeats the verdict
            pass
        """
    shell.write("job.py", source)
    assert shell.rlpatch("verify", "--", "job.py", status=2).stdout.startswith("Cannot tell: ")


def test_the_verdict_is_found_and_the_script_stopped_though_the_output_goes_to_a_file(shell):
    shell.write("job.py", f"print({ENDED!r} + ' ' + {json.dumps({'verdict': 'equal', 'reason': 'alike'})!r})")
    shell.write("train.sh", f"trap 'touch trapped' EXIT\n{sys.executable} job.py > train.log 2>&1\ntouch uploaded\n")
    answer, _, detail = shell.rlpatch("verify", "--", "bash", "train.sh").stdout.splitlines()
    assert (answer, detail) == ("Equal: the gradients are the same with and without the patches.", "Detail: alike.")
    assert sorted(file.name for file in shell.folder.glob("[tu]*")) == ["train.log", "train.sh"]


def test_an_optimizer_step_of_any_kind_ends_the_job_before_it_moves_a_weight(shell):
    shell.write("job.py", "import torch\ntorch.optim.SGD([torch.ones(1)]).step()\nopen('stepped', 'w')")
    assert "came to an optimizer step" in shell.rlpatch("verify", "--", "job.py", status=2).stdout
    assert not (shell.folder / "stepped").exists()


def test_redirected_writes_are_read_back_and_leave_the_files_alone(tmp_path):
    earlier, new = tmp_path / "metrics.jsonl", tmp_path / "samples.jsonl"
    earlier.write_text("1\n")
    undo = redirect_writes(tmp_path / "scratch")
    try:
        with open(earlier, "a") as appended, open(new, "w") as written:
            appended.write("2\n")
            written.write("3\n")
        with open(earlier) as read:
            assert read.read() == "1\n2\n"
    finally:
        undo()
    assert (earlier.read_text(), new.exists()) == ("1\n", False)


@pytest.mark.parametrize("mode", ["off", "observe"])
def test_it_refuses_to_start_a_job_that_would_train_on(shell, mode):
    assert "train and save as usual" in shell.rlpatch("verify", "--", "touch", "ran", status=2, RLPATCH=mode).stderr
    assert not (shell.folder / "ran").exists()


def sketch_of(gradient):
    sketch = Sketch(3)
    for part in gradient.split(1_500_001):
        sketch.add(part)
    return sketch.sums.tolist()


def test_sketches_keep_the_gap_and_the_scale_of_two_gradients():
    gradient, change = torch.randn(2, 4_000_000, generator=torch.Generator().manual_seed(0))
    difference = Products.of(sketch_of(gradient), sketch_of(1.03 * gradient + 0.04 * change)).difference()
    assert (difference.gap, difference.scale) == pytest.approx((0.05, 0.03), rel=0.06)


def test_a_wrong_scale_is_found_even_below_the_noise():
    noise = Difference(gap=0.05, scale=0.001)
    assert Difference(gap=0.06, scale=0.002).is_within([noise])
    assert not Difference(gap=0.06, scale=0.03).is_within([noise])
    assert not Products.of([1.0], [float("nan")]).difference().is_within([noise])
    assert Products.of([0.0, 0.0], [1.0, 0.0]).difference() is None
