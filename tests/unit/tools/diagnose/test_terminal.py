"""What `rlpatch diagnose` prints for people: the answer, then what to do, then the detail."""

import pytest

from rlpatch.tools.cli import main
from tests.unit.tools.diagnose.simulated import Simulated, verl_log
from tests.unit.tools.diagnose.test_crashes import NO_ROOM, STEPS, UPDATE, death
from tests.unit.tools.diagnose.test_shares import ON_MEGATRON, run_of


@pytest.fixture
def printed(tmp_path, capsys):
    """Return the lines that `diagnose` prints for a log with this text."""

    def printed(text, *options):
        (tmp_path / "log").write_text(text)
        main(["diagnose", "log", *options])
        return capsys.readouterr().out.splitlines()

    return printed


def test_a_fault_comes_first_then_its_fix_then_evidence_and_cost(printed):
    lines = printed(verl_log(Simulated(creep=0.5).metrics()) + "step:101 - timing_s/gen:6", "--gpus", "512")
    assert lines[0].startswith("Verdict: 1 fault. Creep: update_actor, which costs 1")
    assert lines[1].startswith("What to do: Run with rlpatch's `autograd_leak` patch")
    assert lines[2:4] == ["", "FAULT  Creep: update_actor"]
    assert [line.split()[0] for line in lines[4:6]] == ["evidence", "cost"]
    assert "GPU-hours" in lines[5]
    assert lines[7].endswith("on 512 GPUs.")
    assert lines[-1].startswith("Could not use 1 line")


def test_a_crash_says_what_happened_and_quotes_the_error_below(printed):
    lines = printed(STEPS + death(f"{UPDATE} t.py:backward", NO_ROOM))
    assert lines[0].startswith("Verdict: Died. The job ran out of GPU memory in the backward pass")
    assert lines[1].startswith("What to do: Put fewer tokens")
    assert [NO_ROOM in line for line in lines[:5]] == [False, False, False, False, True]


def test_a_note_has_its_fix_beside_it(printed):
    lines = printed(verl_log(Simulated(lengths=2.5).metrics()))
    assert lines[:3] == [
        "Verdict: Healthy. No fault was found in 100 steps, but see the 1 note below.",
        "",
        "note  Length growth",
    ]
    assert [line.split()[0] for line in lines[3:6]] == ["evidence", "cost", "fix"]


def test_a_short_run_gets_its_open_question_and_its_shares_but_no_savings_that_start_at_zero(printed):
    assert printed(run_of()) == [
        "Verdict: Cannot tell whether steps are getting slower: a trend needs 15 timed steps after warm-up.",
        "",
        "Read 6 timed steps from log (verl-console). The median step takes 100 s.",
        "Time: 10 min in all, of which update_actor 45%, gen 40%, old_log_prob 15%.",
    ]


def test_savings_name_only_the_patches_that_the_log_says_something_about(printed):
    *_, in_all, skip = printed(run_of(settings=ON_MEGATRON))
    assert (
        in_all == "rlpatch would save an estimated 9% to 16% of the time: the run would be 1.10 to 1.20 times as fast."
    )
    assert skip.split()[:4] == ["skip", "9%", "to", "16%"]  # the old log-prob pass, which takes 15%
