"""Why a job died, and errors that it survived."""

import pytest

from tests.unit.tools.diagnose.simulated import Simulated, verl_log

STEPS = verl_log(Simulated(steps=30, noise=0.005, pauses=False).metrics())
LATER = verl_log(Simulated(steps=30, noise=0.005, pauses=False).metrics(), first=31)
NO_ROOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.10 GiB."
GONE = "ray.exceptions.ActorDiedError: The actor died. (1) The process is killed by SIGKILL by OOM killer."
KILLED = (
    "(raylet) [E 71 71] node_manager.cc:9: 3 Workers (tasks / actors) killed due to memory pressure (OOM), 0 crashed\n"
)
WATCHDOG = (
    "(WorkerDict pid=55) [rank5]:[E1 NCCL.cpp:1] [Rank 5] Watchdog caught collective operation timeout: WorkNCCL()\n"
)
UPDATE = "workers/engine_workers.py:update_actor engine/base.py:forward_backward_batch"


def traceback(frames, error, prefix=""):
    """Return a traceback through `frames`, which are `file:function` with spaces between."""
    places = (frame.split(":") for frame in frames.split())
    lines = (line for file, name in places for line in (f'  File "/env/{file}", line 7, in {name}', "    call()"))
    return "".join(f"{prefix}{line}\n" for line in ("Traceback (most recent call last):", *lines, error))


def death(frames, error):
    """Return a worker's error as Hydra and Ray print it in the driver."""
    runner = traceback("main_ppo.py:main", "ray.exceptions.RayTaskError(X): ray::TaskRunner.run() (pid=7, ip=10.0.0.1)")
    inner = traceback(f"trainer/ray_trainer.py:fit {frames}", error).partition("\n")[2]
    return f"Error executing job with overrides: ['a=1']\n{runner}{inner}\nSet HYDRA_FULL_ERROR=1\n"


def crash_in(result):
    return next((finding for finding in result["findings"] if finding["kind"] == "crash"), None)


@pytest.mark.parametrize("steps", ["", STEPS], ids=["at once", "later"])
@pytest.mark.parametrize(
    ("frames", "error", "cause", "phase", "advice"),
    [
        (f"{UPDATE} torch/optim/adam.py:_init_group", NO_ROOM, "device_memory", "optimizer", "more GPUs"),
        (f"{UPDATE} torch/_tensor.py:backward", NO_ROOM, "device_memory", "backward", "fewer tokens"),
        (f"{UPDATE} gpt_model.py:forward", NO_ROOM, "device_memory", "forward", "fewer tokens"),
        ("w.py:compute_log_prob gpt_model.py:forward", NO_ROOM, "device_memory", "log_prob", "log-prob passes' own"),
        ("w.py:wake_up", "RuntimeError: CUDA Error: out of memory", "device_memory", "weight_sync", "Offload"),
        ("w.py:save_checkpoint", "OSError: [Errno 28] No space left on device", "disk", "checkpoint", "incomplete"),
        ("w.py:save_checkpoint", "RuntimeError: unexpected pos 96 vs 64", "disk", "checkpoint", "disk is most likely"),
        (UPDATE, "KeyError: 'my_column'", "error", "train_other", "does not know"),
    ],
)
def test_it_gives_the_cause_the_phase_and_a_fix_for_that_phase(diagnosed, steps, frames, error, cause, phase, advice):
    result = diagnosed(steps + death(frames, error))
    crash = result["findings"][0]
    assert (result["verdict"], crash["kind"], crash["cause"], crash["phase"]) == ("faults", "crash", cause, phase)
    assert error in crash["message"]
    assert advice in crash["fix"]
    assert ("micro-batch" in crash["fix"]) == (phase in ("forward", "backward", "log_prob"))
    assert crash["evidence"]["after_step"] == (30 if steps else None)


@pytest.mark.parametrize(
    ("earlier", "cause", "rank"),
    [
        (KILLED, "host_memory", None),
        (WATCHDOG, "collective_timeout", 5),
        (traceback(f"{UPDATE} t.py:backward", NO_ROOM, "(WorkerDict pid=52) [rank2]: ") + WATCHDOG, "device_memory", 2),
        (traceback(UPDATE, "IndexError: 9", "(WorkerDict pid=51) [rank1]: ") + WATCHDOG, "error", 1),
        (traceback("m.py:compute_score", "TimeoutError: 5 s", "(Reward pid=9) ") + WATCHDOG, "collective_timeout", 5),
        ("", "error", None),
    ],
    ids=["host", "timeout", "memory, then timeout", "error, then timeout", "a caught error, then timeout", "no word"],
)
def test_the_first_real_error_is_found_behind_its_echoes(diagnosed, earlier, cause, rank):
    crash = crash_in(diagnosed(STEPS + earlier + death(UPDATE, GONE)))
    assert (crash["cause"], crash.get("rank")) == (cause, rank)


def test_ranks_that_write_their_tracebacks_at_once_are_told_apart(diagnosed):
    first = traceback(f"{UPDATE} t.py:backward", NO_ROOM, "(WorkerDict pid=52) [rank2]: ")
    second = traceback(
        f"{UPDATE} t.py:optimizer_step", "RuntimeError: Connection closed by peer", "(WorkerDict pid=53) "
    )
    mixed = "".join(b + a for a, b in zip(first.splitlines(True), second.splitlines(True), strict=True))
    crash = crash_in(diagnosed(STEPS + mixed + death(UPDATE, GONE)))
    assert (crash["cause"], crash["phase"], crash["rank"]) == ("device_memory", "backward", 2)


def test_a_log_copied_from_a_page_gives_the_same_crash(diagnosed):
    text = STEPS + death(f"{UPDATE} t.py:backward", NO_ROOM)
    assert crash_in(diagnosed(text.replace(" ", "\xa0"))) == crash_in(diagnosed(text))


@pytest.mark.parametrize("prefix", ["0: ", "2026-01-05T10:00:00.1Z ", "gpu-node07: "])
def test_a_launchers_prefix_changes_nothing(diagnosed, prefix):
    text = STEPS + death(f"{UPDATE} t.py:backward", NO_ROOM)
    assert crash_in(diagnosed("".join(prefix + line for line in text.splitlines(True)))) == crash_in(diagnosed(text))


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (traceback("train.py:<module> trainer.py:train", "ray.exceptions.ActorDiedError: gone"), "error"),
        (traceback("train.py:<module>", "ZeroDivisionError: division by zero"), "error"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=4.batch.\n", "host_memory"),
        ("slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT 2026-01-05T10:00:00 DUE TO TIME LIMIT ***\n", "error"),
        ("run.sh: line 9: 4242 Killed     python3 -m verl.trainer.main_ppo\n", "error"),
        ("Could not override 'trainer.nnode'.\nSet the environment variable HYDRA_FULL_ERROR=1\n", "error"),
    ],
)
def test_other_ways_to_end(diagnosed, ending, cause):
    assert crash_in(diagnosed(STEPS + ending))["cause"] == cause


def test_errors_that_were_written_out_before_the_steps_still_count(diagnosed):
    crash = crash_in(diagnosed(death(f"{UPDATE} t.py:backward", NO_ROOM) + STEPS))
    assert (crash["evidence"]["after_step"], crash["evidence"]["restarted"]) == (30, False)


def test_a_restart_does_not_hide_a_death(diagnosed):
    again = verl_log(Simulated(steps=30, pauses=False).metrics(), first=21, pid=8)
    assert crash_in(diagnosed(STEPS + death(UPDATE, NO_ROOM) + again))["evidence"]["restarted"]


REWARDS = traceback("m.py:compute_score", "ValueError: no answer", "(Reward pid=9) ")


@pytest.mark.parametrize(
    "text",
    [
        STEPS + REWARDS + LATER,
        STEPS + LATER + REWARDS,
        STEPS + traceback(f"trainer.py:fit {UPDATE}", NO_ROOM, "(TaskRunner pid=7) ") + LATER,
        STEPS + KILLED + WATCHDOG + LATER,
        STEPS + LATER + KILLED.replace("3 Workers", "0 Workers"),
        STEPS + LATER + "WARNING: lower this if you see CUDA out of memory, or No space left on device\n",
        STEPS + LATER + traceback("solution.py:<module>", "NameError: x", "(TaskRunner pid=7) "),
        STEPS + LATER + "Exception ignored in: <function f>\n" + traceback("a.py:<module>", "OSError: closed"),
        "Total training steps: 60\n" + STEPS + LATER + "(raylet) A worker died or was killed while executing a task\n",
        STEPS + LATER + "Final validation metrics: {}\n" + WATCHDOG,
    ],
    ids=range(10),
)
def test_what_a_job_survived_is_no_crash(diagnosed, text):
    result = diagnosed(text)
    assert (result["verdict"], crash_in(result)) == ("healthy", None)


def test_a_ranks_error_that_nothing_follows_is_never_healthy(diagnosed):
    result = diagnosed(STEPS + LATER + traceback(UPDATE, "IndexError: 9", "(WorkerDict pid=51) "))
    assert result["verdict"] == "cannot_tell"
    assert "IndexError: 9" in result["cannot_tell"][0]["reason"]
