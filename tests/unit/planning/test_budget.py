import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlpatch.batching.budget.saved_budgets import SavedBudget
from rlpatch.planning.budget import Limits, PeakReading, Tuner, limits
from tests.harness.loops import MIB, in_ranks

ROOM = 60e9


def budgets(configured, best, fixed_share, noise, seed, least=1, passes=12):
    """Return each pass's budget and tokens on a device that `best` tokens just fit, with readings off by `noise`."""
    rng, slope = random.Random(seed), (1 - fixed_share) * ROOM / best
    tuner, readings, used = Tuner(configured, configured), [], []
    for _ in range(passes):
        allowed = tuner.next_pass(limits(readings, ROOM), least)
        tokens = max(int(allowed * rng.uniform(0.95, 1)), 1)
        readings.append(PeakReading(tokens, int((fixed_share * ROOM + slope * tokens) * rng.uniform(1 - noise, 1))))
        used.append((tuner.budget, allowed))
    return used


DEVICES = {"best": st.integers(2_000, 200_000), "fixed_share": st.floats(0, 0.4), "seed": st.integers(0, 999)}


@given(**DEVICES)
def test_from_twice_the_best_it_is_within_a_tenth_in_five_passes(best, fixed_share, seed):
    _, allowed = budgets(2 * best, best, fixed_share, noise=0, seed=seed)[4]
    assert 0.9 * best <= allowed <= 1.001 * best


@given(start=st.floats(0.05, 5), noise=st.floats(0, 0.3), **DEVICES)
def test_it_only_lowers(start, noise, best, fixed_share, seed):
    configured = int(start * best)
    history = [configured] + [budget for budget, _ in budgets(configured, best, fixed_share, noise=noise, seed=seed)]
    assert history == sorted(history, reverse=True)
    assert start > 0.55 or history[-1] == configured


def test_it_never_goes_below_the_longest_sequence():
    assert budgets(40_000, 10_000, 0.1, noise=0, seed=0, least=17_000)[-1] == (17_000, 17_000)
    assert Tuner(8_000, tokens=8_000).next_pass(limits([PeakReading(8_000, 10**9)], available=-5), 300) == 300


def test_short_batches_do_not_lower_a_budget_that_they_never_filled():
    tuner = Tuner(35_000, tokens=35_000)
    assert tuner.next_pass(limits([PeakReading(1_000, 3 * 10**9)], ROOM), 100) == 20_000
    assert (
        tuner.next_pass(limits([PeakReading(1_000, 3 * 10**9), PeakReading(20_000, 20 * 10**9)], ROOM), 100) == 35_000
    )


def test_two_noisy_readings_do_not_lower_it_far_too_much():
    """From SkyRL, whose padding varies with the batch. The line through them gives 143."""
    assert 200 < limits([PeakReading(391, 8_570_000), PeakReading(277, 7_430_000)], available=5_960_000).measured < 223


def test_readings_that_say_nothing_set_no_limit():
    assert limits([], ROOM) == limits([PeakReading(0, 5), PeakReading(5, 0)], ROOM) == Limits()


def test_the_trainer_still_reads_the_peak_of_the_whole_run():
    def loop(_):
        from rlpatch.core.hook import running

        window, cuda = running["batching"].state.memory.window, torch.cuda
        torch.empty(50 * MIB, dtype=torch.uint8)
        window.open(cuda)
        torch.empty(20 * MIB, dtype=torch.uint8)
        seen = [window.peak(cuda), cuda.max_memory_allocated(), cuda.max_memory_reserved()]
        torch.empty(30 * MIB, dtype=torch.uint8)
        cuda.reset_peak_memory_stats()
        return [size / MIB for size in (*seen, window.peak(cuda), cuda.max_memory_allocated())]

    assert in_ranks(1, loop, {}, device=1 << 30) == [[20, 50, 50, 30, 0]]


def test_the_rehearsed_device_counts_storages_and_refuses_to_overflow():
    def loop(_):
        whole = torch.empty(6 * MIB, dtype=torch.uint8)
        view = whole[:10]
        del whole
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 5\.00 MiB"):
            torch.empty(5 * MIB, dtype=torch.uint8)
        held = torch.cuda.memory_allocated()
        del view
        return held / MIB, torch.cuda.memory_allocated()

    assert in_ranks(1, loop, device=10 * MIB) == [(6, 0)]


JOB = {"kind": "train", "configured": 35_000, "ranks": 16, "parameters": 3_000, "device_gib": 80}


def test_the_lowest_saved_budget_is_used_and_only_by_the_same_job(tmp_path):
    saved = SavedBudget(tmp_path / "a [b]*", JOB)
    assert saved.load() is None
    files = [saved.save(rank, tokens) for rank, tokens in enumerate((9_000, 7_000, 8_000))]
    assert saved.load() == (7_000, files[1])
    assert SavedBudget(saved.folder, JOB | {"ranks": 8}).load() is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_format_1_file_opens_after_an_editor_has_saved_it(tmp_path, encoding):
    file = tmp_path / "train-64b9d8c328e0-rank3.json"
    file.write_text(json.dumps({"format": 1, "tokens": 17_000, "job": JOB}, indent=2), encoding, newline="\r\n")
    assert SavedBudget(tmp_path, JOB).load() == (17_000, file)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "JSONDecodeError"),
        ("[" * 100_000, "RecursionError"),
        ('{"format": 1}', "tokens"),
        ('{"format": 1, "tokens": -3}', "not a positive whole number"),
        ('{"format": "1", "tokens": 5}', "format is not a positive whole number"),
        ('{"format": 2, "tokens": 5}', "it has format 2"),
    ],
    ids=range(6),
)
def test_a_damaged_file_costs_a_warning_and_is_kept(tmp_path, capsys, text, cause):
    saved = SavedBudget(tmp_path, JOB)
    good, bad = saved.save(0, 9_000), saved.save(1, 5)
    bad.write_text(text)
    assert saved.load() == (9_000, good)
    assert cause in capsys.readouterr().err
    assert bad.read_text() == text
