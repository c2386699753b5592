"""The watchdog on a clock of the test's, and the answers of real threads and processes."""

import asyncio
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future

import pytest

from rlpatch.seams import LoggedStep, TrainerTimer
from rlpatch.telemetry.collector import Collector, Delivery
from rlpatch.telemetry.hangs import phase_note, stacks
from rlpatch.telemetry.hangs.hang import Hang
from rlpatch.telemetry.hangs.protocol import Answer, CheckIn, NoteAddress, Stage, Whereabouts
from rlpatch.telemetry.hangs.watchdog import ANSWER_S, Limits, Watchdog
from rlpatch.telemetry.record import read_record
from rlpatch.telemetry.recorder import Recorder
from rlpatch.telemetry.rows import Destination
from rlpatch.telemetry.run import Process
from rlpatch.telemetry.timeline import Activity

HOUR_S = 3600
LIMITS = Limits(least_s=120, factor=3, pause_s=2 * HOUR_S)
WAITING = Whereabouts("waiting", "grad_sync", tuple(f"megatron.core:{line} in reduce" for line in range(40)))
STUCK = Whereabouts("working", "forward", ("my.model:7 in attend",))


class Job:
    """Processes that check in only when the watchdog has asked them to. A rank whose place is None never does."""

    def __init__(self, ranks=4):
        self.now, self.stage, self.steps, self.check_ins, self.entries = 0.0, Stage.OUTSIDE, 0, 0, []
        processes = {rank: Process("actor", f"node-{rank // 8}", 100 + rank, rank) for rank in range(ranks)}
        processes["driver"] = Process("driver", "head", 7)
        self.places = dict.fromkeys(range(ranks), WAITING) | {"driver": Whereabouts("working", "update_actor")}
        self.notes = {}  # what a neighbour would read of a frozen rank
        self.watchdog, self.due = Watchdog(LIMITS, processes, lambda: self.now), {}
        for name in processes:
            self.send(name)

    def send(self, name, *entries, answer=None):
        stage = self.stage if name == "driver" else Stage.OUTSIDE
        request, added = self.watchdog.receive(CheckIn(name, stage, NoteAddress(1, 1), answer), list(entries))
        self.entries += added
        self.check_ins += 1
        self.due[name] = self.now + request.after_s
        if request.wants_answer:
            seen = {other: self.notes[other] for other in request.neighbours if other in self.notes}
            self.send(name, answer=Answer(self.places[name], seen))

    def spend(self, seconds, stage=Stage.STEP):
        self.stage, end = stage, self.now + seconds
        self.send("driver")
        while (soonest := min(due for name, due in self.due.items() if self.places[name])) <= end:
            self.now = max(self.now, soonest)
            for name in [name for name, due in self.due.items() if due <= self.now and self.places[name]]:
                self.send(name)
        self.now = end

    def step(self, *seconds, **fields):
        for step_s in seconds:
            self.spend(step_s)
            self.steps += 1
            self.send("driver", {"kind": "step", "step": self.steps, "ended": self.now, **fields})
        return self

    @property
    def hangs(self):
        return [Hang.of(entry) for entry in self.entries if entry["kind"] == "hang"]


@pytest.mark.parametrize(("earlier", "limit"), [([10] * 3, 120), ([100, 300, 100], 900), ([5000, 100], 300)])
def test_a_late_step_is_named_once_and_taken_back_when_it_ends(capsys, earlier, limit):
    assert not Job().step(*earlier, limit + ANSWER_S - 1).hangs

    job = Job().step(*earlier, 20 * HOUR_S)
    (hang,) = job.hangs
    assert (hang.after_step, hang.seconds) == (len(earlier), pytest.approx(limit + ANSWER_S))
    assert [entry["kind"] for entry in job.entries] == ["hang", "hang_over"]
    assert capsys.readouterr().err.count("rlpatch: warning: ") == 2


def test_the_step_that_a_job_dies_in_does_not_end_the_hang():
    assert [entry["kind"] for entry in Job().step(10).step(600, failed=True).entries] == ["hang"]


def test_a_first_long_pause_is_no_hang_and_does_not_delay_the_next_alarm():
    job = Job().step(10, 10)
    job.spend(HOUR_S, Stage.PAUSE)
    assert not job.step(10).hangs
    assert job.step(600).hangs[0].seconds == pytest.approx(LIMITS.least_s + ANSWER_S)


@pytest.mark.parametrize(("steps", "stage"), [((), Stage.OUTSIDE), ((), Stage.STEP), ((10,), Stage.PAUSE)])
def test_without_a_usual_time_only_hours_without_a_finished_call_are_a_hang(steps, stage):
    job = Job().step(*steps)
    for _ in range(5):
        job.spend(HOUR_S, stage)
        job.send(0, {"kind": "work"})
    assert not job.hangs
    job.spend(3.1 * HOUR_S, stage)
    assert len(job.hangs) == 1


def test_a_job_whose_ranks_have_finished_is_not_hung():
    job = Job().step(10, 10)
    job.places |= dict.fromkeys(range(4))
    job.spend(10 * HOUR_S, Stage.OUTSIDE)
    assert not job.hangs


def test_ranks_that_report_in_every_step_are_asked_for_nothing_more():
    job, ranks, steps = Job(ranks=16), 16, 50
    job.check_ins = 0
    for _ in range(steps):
        for rank in range(ranks):
            job.send(rank, {"kind": "work"})
        job.step(60)
    assert job.check_ins == steps * (ranks + 2)  # the driver begins and ends each step


def hung_job(ranks=1000):
    """Return a job with a stopped rank, a lost node, a rank that is stuck, and many ways of waiting."""
    job = Job(ranks).step(10, 10)
    job.places |= {rank: Whereabouts("waiting", "pipeline", (f"p2p:{rank % 30} in recv",)) for rank in range(600, 900)}
    job.places |= {5: None, 417: STUCK} | dict.fromkeys(range(16, 24))
    job.notes[5] = Whereabouts("stopped", "backward")
    job.spend(600)
    return job


def test_a_thousand_ranks_fit_a_screen_with_the_odd_ones_first(capsys):
    (hang,) = hung_job().hangs
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 120
    assert lines[1:5] == [
        "rlpatch:   actor rank 5: not reporting (stopped by a signal) in backward [node-0 pid 105]",
        "rlpatch:   actor ranks 16-23 (8): not reporting [node-2 pid 116]",
        "rlpatch:   actor rank 417: working in forward [node-52 pid 517]",
        "rlpatch:       my.model:7 in attend",
    ]
    assert "driver: working in update_actor" in lines[-2]
    assert lines[-1].endswith("690 waiting in grad_sync, 290 waiting in pipeline")
    assert sorted(rank for group in hang.groups for rank in group.ranks) == list(range(1000))


def test_a_watchdog_that_fails_leaves_the_record_going(capsys, monkeypatch):
    monkeypatch.setattr(Watchdog, "receive", lambda *_: 1 / 0)
    destination = Destination(".", "run-1-a", {})
    collector = Collector(destination, hang_limits=LIMITS)
    for name in "ab":
        assert collector.receive(Delivery("", 0, [{"kind": "process", "process": name}], CheckIn(name))).request is None
    assert list(read_record(destination.path).processes) == ["a", "b"]
    assert capsys.readouterr().err.count("the watch for hangs has stopped") == 1


class SharedLink:
    """Takes several recorders to one collector, a delivery at a time, as Ray's actor does."""

    def __init__(self, collector):
        self.collector, self.lock = collector, threading.Lock()

    def send(self, delivery):
        with self.lock:
            (reply := Future()).set_result(self.collector.receive(delivery))
        return reply

    def close(self):
        pass


class Block:
    """Stands for the timer that a trainer makes for one block."""


def test_recorders_answer_from_their_threads_but_not_during_a_pause(capsys):
    destination = Destination(".", "run-1-a", {})
    link = SharedLink(Collector(destination, hang_limits=Limits(0.7, 1, HOUR_S)))
    driver, rank, released = Recorder(), Recorder(), threading.Event()
    for recorder in (driver, rank):
        recorder.start(device_events=False)
        recorder.connect(link, dict, speaks=False)
    rank.identify("actor", {"rank": 3, "dp": 3})

    def train(password):
        with rank.timeline.span(Activity("train_other")), rank.timeline.span(Activity("backward")):
            released.wait()

    threading.Thread(target=train, args=("open sesame",), daemon=True).start()
    try:
        driver.end_step(LoggedStep(1, 0.1, 0, {}, {}, print), wait_s=30)
        step, save = Block(), Block()
        driver.begin_trainer_timer(TrainerTimer("step", True, False, step))
        driver.begin_trainer_timer(TrainerTimer("save", False, True, save))
        time.sleep(2.5)
        assert not read_record(destination.path).hangs
        del save
        give_up_at = time.monotonic() + 60
        while not (hangs := read_record(destination.path).hangs) and time.monotonic() < give_up_at:
            time.sleep(0.1)
    finally:
        released.set()
        driver.stop()
        rank.stop()
    stuck, waiting = hangs[0].groups
    assert (stuck.ranks, stuck.phase, waiting.role, waiting.phase) == ((3,), "backward", "driver", "step")
    assert any(frame.startswith(f"{__name__}:") and frame.endswith(" in train") for frame in stuck.stack)
    assert "sesame" not in capsys.readouterr().err + destination.path.read_text()


def test_a_task_that_awaits_shows_its_own_frames_and_not_the_event_loops():
    callers = []

    async def generate():
        callers.append(stacks.current_caller())
        await asyncio.Event().wait()

    async def look():
        task = asyncio.create_task(generate())
        await asyncio.sleep(0)
        stack = stacks.stack_of(callers[0])
        task.cancel()
        return stack

    assert [frame.rpartition(" in ")[2] for frame in asyncio.run(look())] == ["wait", "generate"]


FROZEN = """
    import ctypes
    from rlpatch.telemetry.timeline import Activity, Timeline

    timeline = Timeline(print, device_events=False)
    timeline.note.share("abc")
    with timeline.span(Activity("optimizer")):
        with timeline.span(Activity("grad_norm")):
            pass
        print(timeline.note.address.descriptor, flush=True)
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
"""


def test_a_frozen_process_shows_its_phase_to_a_neighbour(shell):
    with shell.start(sys.executable, shell.write("frozen.py", FROZEN)) as frozen:
        try:
            address = NoteAddress(frozen.pid, int(frozen.stdout.readline()))
            assert phase_note.read("abc", address) == Whereabouts("silent", "optimizer")
            assert phase_note.read("another", address) is None
            frozen.send_signal(signal.SIGSTOP)
            os.waitpid(frozen.pid, os.WUNTRACED)
            assert phase_note.read("abc", address) == Whereabouts("stopped", "optimizer")
        finally:
            frozen.kill()
    assert phase_note.read("abc", address) is None
