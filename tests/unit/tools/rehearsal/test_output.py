"""What `rehearse` and `demo` print, and their exit status, for each kind of result."""

import re

import pytest

from rlpatch.core import Outcome, State
from rlpatch.tools.cli.rehearse import exit_status
from rlpatch.tools.report.rehearsal import show_demo, show_rehearsal
from tests.support import ROOT

EQUAL = {
    "verdict": "equal",
    "error": None,
    "gap": 2e-7,
    "tolerance": 1e-5,
    "parameter": "0.embedding",
    "optimizer_steps": 4,
    "corrects": None,
    "resume": None,
    "engine": None,
    "metrics": {},
    "left_out": ["The reward model is not run."],
    "changed": {"trainer.nnodes": [4, 1]},
    "patches": {"skip": Outcome(State.APPLIED, "it skips", 3).as_dict()},
    "log": "patched/job.log",
    "flops": {"stock": [10, 10], "patched": [30, 7]},
    "peak_bytes": {"stock": 100, "patched": 150},
    "device_bytes": 200,
}
FAILED_PATCH = {"skip": Outcome(State.FAILED, "it raised").as_dict()}
LOST_WEIGHTS = {"verdict": "differs", "step": 1, "reason": "it has other weights", "log": "resumed/job.log"}
STALE = {"name": "vllm", "verdict": "differs", "error": None, "tolerance": 1e-4, "log": "patched-alone/job.log"}
# How the result differs from EQUAL, then the answer, the next step and the exit status.
CASES = {
    "equal": ({}, "are equal with and without rlpatch.", "rlpatch verify --", 0),
    "a patch failed": ({"patches": FAILED_PATCH}, "these patches failed: skip", "RLPATCH_SKIP=0", 1),
    "gradients": ({"verdict": "differs", "gap": 0.1}, "GRADIENTS DIFFER", "Do not train", 1),
    "metrics": ({"verdict": "differs", "metrics": {"kl": [1, 2]}}, "METRICS DIFFER", "Do not train", 1),
    "corrected": ({"verdict": "differs", "gap": 0.1, "corrects": "Hooks."}, "GRADIENTS DIFFER", "Train with", 2),
    "resume": ({"resume": LOST_WEIGHTS}, "are equal with and without rlpatch.", "A restart would lose training", 2),
    "engine": ({"engine": STALE | {"gaps": {"stock": [0], "patched": [0.1]}}}, "are equal", "a bug in rlpatch", 1),
    "both engines": (
        {"engine": STALE | {"gaps": {"stock": [None], "patched": [0.1]}}},
        "are equal",
        "So would stock",
        2,
    ),
    "stock": ({"verdict": "stock_fails", "gap": None, "error": "KeyError"}, "even without", "Correct the launch", 2),
    "patched": ({"verdict": "patched_fails", "gap": None, "error": "KeyError"}, "fails with it", "Do not train", 1),
}


@pytest.mark.parametrize(("changes", "answer", "next_step", "status"), CASES.values(), ids=CASES)
def test_the_answer_comes_first_then_what_to_do_then_the_detail(capsys, changes, answer, next_step, status):
    show_rehearsal(EQUAL | changes)
    first, second, detail = capsys.readouterr().out.split("\n\n", 2)
    assert answer in first.splitlines()[0]
    assert changes.get("error", "of the step's largest gradient") in first
    assert next_step in second
    assert detail.index("The reward model is not run.") < detail.index("trainer.nnodes")
    assert exit_status(EQUAL | changes) == status


def test_it_says_what_the_memory_bought(capsys):
    show_rehearsal(EQUAL)
    assert (
        "70% of stock's arithmetic. The memory peaked at 1.50 times stock's, on a device that holds 2.00 times"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("stock", "patched", "speed"),
    [
        ([5, 2, 4], [20, 1, 2], "3.00 s a step in stock, and 1.50 s with rlpatch: 2.0 times as fast."),
        ([5, 2], [20, 3], "2.00 s a step in stock, and 3.00 s with rlpatch: no faster."),
        ([5], [20], "use --steps 2 or more."),
    ],
)
def test_the_demo_begins_and_ends_with_the_times_after_the_first_step(capsys, tmp_path, stock, patched, speed):
    show_demo(EQUAL | {"training_seconds": {"stock": stock, "patched": patched}}, tmp_path, tmp_path / "report.html")
    lines = capsys.readouterr().out.splitlines()
    assert "the same gradients and metrics" in lines[0]
    assert lines[1].endswith(speed)
    assert lines[-1].endswith(speed)


def test_the_package_names_no_module_of_the_tests():
    def names_tests(file):
        return re.search(r"\btests\.[a-z]|import tests\b|from tests\b", file.read_text())

    assert names_tests(ROOT / "tests/harness/job.py")
    assert list(filter(names_tests, (ROOT / "rlpatch").rglob("*.py"))) == []
