"""What came between a job's last step and its end: a hang, or a save that left memory behind."""

from datetime import datetime, timedelta

import pytest

from rlpatch.telemetry import saved
from tests.unit.tools.diagnose.simulated import skyrl_lines, verl_log
from tests.unit.tools.diagnose.test_crashes import GONE, KILLED, NO_ROOM, UPDATE, WATCHDOG, crash_in, death, traceback
from tests.unit.tools.diagnose.test_shares import saving


def clock(minutes):
    """Return the time this long after the last step."""
    return datetime.fromisoformat("2026-05-11 20:00:00") + timedelta(minutes=minutes)


def worker(minutes, text="synced"):
    return f"(WorkerDict pid=9) INFO:{clock(minutes)},031:{text}\n"


def time_limit(minutes):
    return f"slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT {clock(minutes).isoformat()} DUE TO TIME LIMIT ***\n"


def steps_of_a_minute(count=9, validation_s=0):
    rows = ({"timing_s/step": 60} | ({"timing_s/testing": validation_s} if step == 3 else {}) for step in range(count))
    return "".join(worker(number - count - 1) + verl_log([row], number) for number, row in enumerate(rows, 1))


STEPS = steps_of_a_minute()
STAMPED_ONCE = worker(-600) + verl_log([{"timing_s/step": 60}] * 600)
SAVING = "(TaskRunner pid=7) local_global_step_folder: /ckpt/global_step_10\n"


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        (STEPS + time_limit(45), 45),
        (STEPS + "".join(worker(minute, "0 requests running") for minute in range(330)) + time_limit(330), 330),
        (STEPS + time_limit(330) + death(UPDATE, GONE), 330),
        (STEPS + SAVING + time_limit(330), 330),
        (STAMPED_ONCE + time_limit(330), 330),
        (STEPS + worker(45) + traceback("main_ppo.py:<module>", "KeyboardInterrupt"), 45),
        (STEPS + time_limit(45) + verl_log([{"timing_s/step": 60}] * 3, 10, pid=8), 45),
    ],
    ids=["silent", "chatter", "echoes", "in a save", "one timestamp", "interrupted", "restarted"],
)
@pytest.mark.parametrize("piece", [saved.PIECE, 4096])
def test_a_long_time_without_a_step_is_a_hang(diagnosed, monkeypatch, piece, text, minutes):
    monkeypatch.setattr(saved, "PIECE", piece)
    crash = crash_in(diagnosed(text))
    assert (crash["cause"], crash["cost"]["seconds"]) == ("hang", pytest.approx(60 * minutes, abs=1))
    assert "time zone" not in crash["message"]
    assert "py-spy" in crash["fix"]


@pytest.mark.parametrize(
    "text",
    [
        STEPS + time_limit(3),
        steps_of_a_minute(validation_s=2400) + time_limit(45),
        STEPS + "(TaskRunner pid=7) test_gen_batch meta info: {}\n" + time_limit(45),
        STEPS + "".join(worker(minute, "validation batch done") for minute in range(0, 330, 20)) + time_limit(330),
        STEPS + SAVING + time_limit(45),
        "main_ppo trainer.test_freq=10\n" + STEPS + time_limit(45),
        STAMPED_ONCE + time_limit(100),
        STEPS + "Total training steps: 90\n" + time_limit(330),
        STEPS.replace(str(clock(-1)), "2019-01-01 00:00:00") + time_limit(3),
        verl_log([{"timing_s/step": 60}] * 9) + time_limit(330),
    ],
    ids=[
        *("soon", "long validations", "first validation", "validation goes on", "first save", "validation due"),
        *("one timestamp", "queued again", "a date in a prompt", "no timestamp"),
    ],
)
def test_a_job_that_may_have_been_at_work_was_ended_by_slurm(diagnosed, text):
    crash = crash_in(diagnosed(text))
    assert (crash["cause"], crash["fix"].split(".")[0]) == ("error", "Slurm ended the job")


@pytest.mark.parametrize(("error", "cause"), [(WATCHDOG, "collective_timeout"), (death(UPDATE, GONE), "error")])
def test_a_job_that_had_died_before_did_not_hang(diagnosed, error, cause):
    assert crash_in(diagnosed(STEPS + error + time_limit(330)))["cause"] == cause


def test_a_job_that_went_on_after_its_time_limit_has_no_crash(diagnosed):
    assert not crash_in(diagnosed(STEPS + time_limit(3) + verl_log([{"timing_s/step": 60}] * 3, 10, pid=8)))


def test_a_hang_quotes_the_error_of_the_rank_that_the_others_waited_for(diagnosed):
    crash = crash_in(diagnosed(STEPS + traceback(UPDATE, "IndexError: 9", "(WorkerDict pid=51) ") + time_limit(330)))
    assert (crash["cause"], crash["message"].endswith("IndexError: 9")) == ("hang", True)


def test_a_silence_of_whole_hours_may_be_a_time_zone(diagnosed):
    assert "time zone" in crash_in(diagnosed(STEPS + time_limit(480.5)))["message"]


@pytest.mark.parametrize(
    ("timer", "cause", "phase"), [("sync_weights", "hang", "weight_sync"), ("eval", "error", "step")]
)
def test_skyrls_running_timer_says_where_it_hung(diagnosed, timer, cause, phase):
    text = "".join(skyrl_lines("Started: 'step'", ("step", 60), at=clock(minute)) for minute in range(-5, 1))
    text += skyrl_lines("Started: 'eval'", ("eval", 1), "Started: 'step'", f"Started: '{timer}'", at=clock(1))
    crash = crash_in(diagnosed(text + time_limit(45)))
    assert (crash["cause"], crash["phase"]) == (cause, phase)


WAKING = death("w.py:wake_up", NO_ROOM)


@pytest.mark.parametrize(
    ("text", "blames_the_save"),
    [
        (saving({}, 9) + SAVING + WAKING, True),
        (saving({10: 5}, 10) + death(f"{UPDATE} t.py:backward", NO_ROOM), True),
        (saving({}, 9) + skyrl_lines(("save_checkpoints", 5)) + KILLED, True),
        (saving({5: 5}, 9) + WAKING, False),
        (saving(dict.fromkeys(range(10), 5), 9) + SAVING + WAKING, False),
        (saving({}, 9) + SAVING + death("w.py:wake_up", "KeyError: 'a'"), False),
    ],
    ids=["same step", "next step", "host", "long after", "every step saves", "another error"],
)
def test_memory_that_runs_out_right_after_a_save_is_put_down_to_it(diagnosed, text, blames_the_save):
    assert ("checkpoint" in crash_in(diagnosed(text))["fix"]) == blames_the_save


def test_offload_is_not_advised_where_it_is_on(diagnosed):
    settings = "main_ppo actor.param_offload=True actor.optimizer_offload={}\n"
    assert "offload is on" in crash_in(diagnosed(settings.format(True) + WAKING))["fix"]
    assert "Offload the" in crash_in(diagnosed(settings.format(False) + WAKING))["fix"]
