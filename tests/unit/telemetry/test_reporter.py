import queue
from concurrent.futures import Future

import pytest

from rlpatch.seams import LoggedStep
from rlpatch.telemetry import reporter as module
from rlpatch.telemetry.collector import Reply
from rlpatch.telemetry.links import FileLink
from rlpatch.telemetry.recorder import Recorder
from rlpatch.telemetry.reporter import Reporter
from rlpatch.telemetry.rows import Destination


class SlowLink:
    def __init__(self):
        self.sent = queue.Queue()

    def send(self, delivery):
        self.sent.put((delivery, reply := Future()))
        return reply

    def close(self):
        pass


@pytest.fixture
def link():
    return SlowLink()


@pytest.fixture
def reporter(link):
    reporter = Reporter(link, lambda *_: [], speaks=False)
    yield reporter
    reporter.stop(0)


def test_a_stuck_collector_costs_one_wait_and_bounded_memory(link, reporter):
    assert reporter.ask({"n": -1}, wait_s=0.01) == Reply()
    _, stuck = link.sent.get(timeout=30)
    for number in range(module.MOST_QUEUED + 10):
        assert reporter.ask({"n": number}, wait_s=3600) == Reply()
    assert reporter.dropped == 10

    stuck.set_result(Reply())
    delivery, _ = link.sent.get(timeout=30)
    assert [entry["n"] for entry in delivery.entries] == list(range(10, module.MOST_QUEUED + 10))


@pytest.mark.parametrize(("speaks", "warnings"), [(True, 1), (False, 0)])
def test_a_dead_collector_is_mentioned_only_by_the_process_that_speaks(link, reporter, capsys, speaks, warnings):
    link.send = lambda _: 1 / 0
    reporter.speaks = speaks
    assert [reporter.ask({}, wait_s=30) for _ in range(3)] == [Reply()] * 3
    assert capsys.readouterr().err.count("the collector is gone") == warnings


def test_a_short_step_logs_the_summary_before_it_and_does_not_wait(link):
    def end(number, seconds):
        return recorder.end_step(LoggedStep(number, seconds, 0, {}, {}, print), wait_s=3600, short_step_s=3)

    recorder = Recorder()
    recorder.connect(link, dict, speaks=False)
    slow_send, link.send = link.send, FileLink(Destination(".", "run-1-a", {}), announce=False).send
    assert [end(1, 0.1)["rlpatch/step"], end(2, 5)["rlpatch/step"]] == [1, 2]
    link.send = slow_send
    assert end(3, 0.1)["rlpatch/step"] == 2
    recorder.disconnect(wait_s=0)
    recorder.stop()
