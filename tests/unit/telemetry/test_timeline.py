"""Time is scripted here, so that nothing depends on the machine's speed."""

from types import SimpleNamespace

import pytest

from rlpatch.telemetry import clocks, device, timers
from rlpatch.telemetry.timeline import Activity, Timeline

UPDATE, FORWARD, BACKWARD = Activity("train_other"), Activity("forward"), Activity("backward")


@pytest.fixture
def host(monkeypatch):
    host = SimpleNamespace(now=0.0)
    for module in (clocks, timers):
        monkeypatch.setattr(module, "perf_counter", lambda: host.now)
    return host


class Gpu:
    """Runs queued work behind the host. It has no way to synchronise, and refuses to read a pending event."""

    def __init__(self, host):
        self.host, self.busy_until, self.events_made, self.capturing = host, 0.0, 0, False

    def queue(self, seconds):
        self.busy_until = max(self.busy_until, self.host.now) + seconds

    def current_stream(self):
        return "stream"

    def is_current_stream_capturing(self):
        return self.capturing

    def Event(self, enable_timing):  # noqa: N802
        self.events_made += 1
        return Event(self)


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self, stream):
        assert not self.gpu.capturing
        self.at = max(self.gpu.busy_until, self.gpu.host.now)

    def query(self):
        return self.at <= self.gpu.host.now

    def elapsed_time(self, end):
        assert self.query()
        assert end.query()
        return 1000 * (end.at - self.at)


@pytest.fixture
def gpu(host, monkeypatch):
    gpu = Gpu(host)
    monkeypatch.setattr(device, "cuda_in_use", lambda: gpu)
    monkeypatch.setattr(device, "memory", dict)
    return gpu


def test_phases_are_exclusive_and_waiting_is_told_apart(host):
    entries = []
    timeline = Timeline(entries.append)
    with timeline.span(UPDATE):
        host.now += 1
        timeline.count("tokens", 5)
        for _ in range(2):
            with timeline.span(FORWARD):
                host.now += 2
        with timeline.span(UPDATE._replace(waiting=True)):
            host.now += 8
        assert not entries
    (entry,) = entries
    assert (entry["phases"], entry["wait"], entry["counts"]) == (
        {"train_other": 9, "forward": 4},
        {"train_other": 8},
        {"tokens": 5},
    )


def test_spans_may_end_out_of_order(host):
    entries = []
    timeline = Timeline(entries.append)
    first, second = timeline.span(FORWARD), timeline.span(BACKWARD)
    for act in (first.__enter__, second.__enter__, lambda: first.__exit__(*[None] * 3)):
        act()
        host.now += 1
    second.__exit__(None, None, None)
    assert [entry["phases"] for entry in entries] == [{"forward": 1, "backward": 2}]


def train_on(gpu, timeline, micro_batches=1):
    with timeline.span(UPDATE):
        for _ in range(micro_batches):
            for activity, seconds in ((FORWARD, 2), (BACKWARD, 4)):
                with timeline.span(activity):
                    gpu.queue(seconds)
        gpu.host.now = gpu.busy_until  # the trainer reads its loss


@pytest.mark.parametrize(
    ("events", "expected"),
    [(True, {"train_other": 0, "forward": 2, "backward": 4}), (False, {"train_other": 6, "forward": 0, "backward": 0})],
)
def test_events_give_the_devices_time_where_the_host_clock_cannot(gpu, events, expected):
    entries = []
    train_on(gpu, Timeline(entries.append, device_events=events))
    assert entries[0]["phases"] == expected


def test_a_device_that_is_still_busy_is_not_waited_for(gpu):
    entries = []
    timeline = Timeline(entries.append)
    with timeline.span(UPDATE), timeline.span(BACKWARD):
        gpu.queue(10)
        gpu.host.now += 3
    assert entries[0]["phases"] == {"train_other": 0, "backward": 3}


def test_events_are_reused_and_bounded(gpu):
    entries = []
    timeline = Timeline(entries.append)
    for _ in range(3):
        train_on(gpu, timeline, micro_batches=clocks.MOST_UNREAD)
    assert gpu.events_made == clocks.MOST_UNREAD
    assert sum(entries[-1]["phases"].values()) == 6 * clocks.MOST_UNREAD


def test_no_event_is_recorded_during_a_graph_capture(gpu):
    entries = []
    timeline = Timeline(entries.append)
    gpu.capturing = True
    train_on(gpu, timeline)
    with timeline.span(UPDATE):
        pass
    gpu.capturing = False
    with timeline.span(UPDATE):
        gpu.capturing = True
        train_on(gpu, timeline)
        gpu.capturing = False
    assert [entry["clock"] for entry in entries] == ["host", "host", "cuda"]


def test_a_timer_counts_overlapping_blocks_once(host):
    timer = timers.Timer()
    with timer:
        host.now += 1
        with timer:
            host.now += 2
    host.now += 100
    with timer:
        host.now += 4
    assert (timer.take(), timer.take()) == (7, 0)
