"""A thread that carries rows to the collector, so that training never waits for a disk or an actor."""

import contextlib
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures

from rlpatch.core.messages import warn_once
from rlpatch.telemetry.collector import Delivery, Reply
from rlpatch.telemetry.links import Link
from rlpatch.telemetry.rows import Row

POLL_S = 0.2
CHECK_IN_S = 1.0
SILENCE_S = 120.0
MOST_QUEUED = 4096  # rows; the oldest go first


class Reporter:
    """`gather(asked, has_rows)` adds the rows that are polled for, not queued."""

    def __init__(self, link: Link, gather: Callable[[bool, bool], list[Row]], speaks: bool) -> None:
        self.speaks = speaks  # one process of a job warns about the collector, not all of them
        self.dropped = 0
        self.summary: dict[str, float] = {}  # of the last step that the collector has answered
        self._link, self._gather = link, gather
        self._queue: deque[Row | futures.Future[Reply]] = deque(maxlen=MOST_QUEUED)
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._host = socket.gethostname()
        self._last_sent = 0.0
        self._started = self._stopped = self._late = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            threading.Thread(target=self._serve, name="rlpatch-reporter", daemon=True).start()

    def send(self, *items: Row | futures.Future[Reply]) -> None:
        if not self._stopped:
            self.dropped += max(len(self._queue) + len(items) - MOST_QUEUED, 0)
            self._queue.extend(items)
            if self._wake.empty():
                self._wake.put(None)
            self.start()

    def ask(self, *rows: Row, wait_s: float) -> Reply:
        """Send, and wait for the reply. A stuck collector costs one wait, not one per step."""
        if self._stopped or self._late:
            self.send(*rows)
            return Reply()
        reply: futures.Future[Reply] = futures.Future()
        self.send(*rows, reply)
        if futures.wait([reply], wait_s).done:
            return reply.result()
        self._late = True
        return Reply()

    def flush(self, wait_s: float) -> Reply:
        self._late = False
        return self.ask(wait_s=wait_s) if self._started else Reply()

    def stop(self, wait_s: float) -> Reply:
        last = self.flush(wait_s)
        self._stopped = True
        self._wake.put(None)
        self._link.close()
        return last

    def _serve(self) -> None:
        while not self._stopped:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=POLL_S)
            items = [self._queue.popleft() for _ in range(len(self._queue))]
            askers = [item for item in items if isinstance(item, futures.Future)]
            reply = Reply()
            try:
                reply = self._deliver([item for item in items if isinstance(item, dict)], asked=bool(askers))
            except Exception as error:
                self._warn(f"the collector is gone ({type(error).__name__}); the record ends here")
                self._stopped, self.summary = True, {}
            self._late = False
            for asker in askers:
                asker.set_result(reply)

    def _deliver(self, rows: list[Row], asked: bool) -> Reply:
        rows = self._gather(asked, bool(rows)) + rows
        checking_in = self.speaks and (asked or time.monotonic() - self._last_sent > CHECK_IN_S)
        if not rows and not checking_in:
            return Reply()
        self._last_sent = time.monotonic()
        pending = self._link.send(Delivery(self._host, time.time(), rows))
        while not (pending.done() or futures.wait([pending], POLL_S).done):
            if self._stopped:
                return Reply()
            if time.monotonic() - self._last_sent > SILENCE_S:
                self._warn(f"the collector has not answered for {SILENCE_S:.0f} s; the record may have a gap")
        reply = pending.result()
        self.summary = reply.summary or self.summary
        if reply.problem:
            self._warn(reply.problem)
        return reply

    def _warn(self, problem: str) -> None:
        if self.speaks and not self._stopped:
            warn_once("collector", f"{problem}. Training goes on.")
