"""Restarts that lose steps which a checkpoint held."""

import pytest

from rlpatch.telemetry import saved
from tests.unit.tools.diagnose.simulated import skyrl_console, skyrl_lines
from tests.unit.tools.diagnose.test_shares import found, saving

SAVES = dict.fromkeys(range(5, 50, 5), 4)
FOUND_NONE = "(TaskRunner pid=8) Checkpoint tracker file does not exist: /ckpt/latest_checkpointed_iteration.txt\n"


def by_path(step):
    return f"(TaskRunner pid=8) Resuming from /ckpt/global_step_{step}\n"


def by_search(step):
    return f"(TaskRunner pid=8) Found checkpoint: %s /ckpt/global_step_{step}\n{by_path(step)}"


def restarted(lines, resumed=0, saves=SAVES):
    """Return a log that reaches step 17, prints these lines, and goes on after step `resumed`."""
    return FOUND_NONE + saving(saves, steps=17) + lines + saving({}, steps=3, first=resumed + 1)


@pytest.mark.parametrize(
    ("lines", "resumed", "is_fault"),
    [
        (FOUND_NONE, 0, True),
        ("(TaskRunnerV1 pid=8) INFO:2026-05-11 08:00:00,120:Training from scratch\n", 0, True),
        (by_search(5), 5, True),
        (by_search(10), 10, False),
    ],
)
@pytest.mark.parametrize("piece", [saved.PIECE, 4096])
def test_a_restart_behind_the_newest_checkpoint_is_named(diagnosed, monkeypatch, piece, lines, resumed, is_fault):
    monkeypatch.setattr(saved, "PIECE", piece)
    finding = found(diagnosed(restarted(lines, resumed)), "lost_progress")
    assert (finding["fault"], finding["evidence"]) == (is_fault, {"reached": 17, "resumed": resumed, "last_saved": 15})
    lost_s = sum(100 + SAVES.get(step, 0) for step in range(resumed + 1, 18))
    assert (finding["cost"]["seconds"], finding["cost"]["share"]) == pytest.approx((lost_s, lost_s / 2012))


@pytest.mark.parametrize(
    "text",
    [
        restarted(by_search(15), 15),
        restarted(by_path(5), 5),
        restarted(""),
        restarted(FOUND_NONE + "(TaskRunner pid=9)  'resume_mode': 'disable',\n"),
        restarted(FOUND_NONE, saves={}),
        restarted("Final validation metrics: None\n" + FOUND_NONE),
        restarted("Training from scratch\n", 17),
    ],
    ids=["the newest", "by path", "no search", "turned off", "never saved", "finished", "no restart"],
)
def test_a_restart_that_did_as_asked_is_quiet(diagnosed, text):
    assert not found(diagnosed(text), "lost_progress")


def test_a_checkpoint_of_an_earlier_start_counts(diagnosed):
    text = restarted(by_search(15), 15) + FOUND_NONE + saving({}, steps=2)
    finding = found(diagnosed(text), "lost_progress")
    assert (finding["evidence"]["reached"], finding["cost"]["seconds"]) == (18, 1812)


def skyrl_start(mode, line, first, last, *, with_console):
    text = f"  resume_mode: {mode}\n" + skyrl_lines("Started: 'init_weight_sync_state'", line)
    for number in range(first, last + 1):
        timers = {"generate": 30, "policy_train": 30} | ({} if number % 5 else {"save_checkpoints": 2}) | {"step": 62}
        text += skyrl_lines("Started: 'step'", *timers.items())
        if with_console:
            text += skyrl_console([{f"timing/{name}": seconds for name, seconds in timers.items()}], number)
    return text


@pytest.mark.parametrize("with_console", [False, True])
@pytest.mark.parametrize(
    ("mode", "line", "first", "is_lost"),
    [
        ("latest", "No checkpoint found, starting training from scratch", 1, True),
        ("latest", "Resuming from global_step: 100", 101, True),
        ("latest", "Resuming from global_step: 110", 111, False),
        ("from_path", "Resuming from global_step: 100", 101, False),
        ("none", "", 1, False),
    ],
)
def test_skyrl_is_judged_alike_with_and_without_step_numbers(diagnosed, with_console, mode, line, first, is_lost):
    text = skyrl_start("latest", "Resuming from global_step: 100", 101, 112, with_console=with_console)
    text += skyrl_start(mode, line, first, first + 2, with_console=with_console)
    finding = found(diagnosed(text), "lost_progress")
    assert (finding and finding["evidence"]["reached"]) == (112 if is_lost else None)
