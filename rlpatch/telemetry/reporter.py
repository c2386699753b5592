"""A thread that carries entries to the collector, so that training never waits for a disk or an actor."""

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
from rlpatch.telemetry.hangs.responder import Responder
from rlpatch.telemetry.links import Link
from rlpatch.telemetry.rows import Row

POLL_S = 0.2
CHECK_IN_S = 1.0
SILENCE_S = 120.0
MOST_QUEUED = 4096  # entries; the oldest go first


class Reporter:
    """Sends queued entries from a background thread, one delivery at a time.

    `gather(asked, has_entries)` returns the entries that are polled for and not queued. Its arguments say whether a
    caller is waiting for the reply, and whether a delivery is going out anyway. The `responder` checks in with
    each delivery, and may ask for an empty one.
    """

    def __init__(
        self, link: Link, gather: Callable[[bool, bool], list[Row]], speaks: bool, responder: Responder | None = None
    ) -> None:
        self.speaks = speaks  # one process of a job warns about the collector, not all of them
        self.dropped = 0
        self.summary: dict[str, float] = {}  # of the last step that the collector has answered
        self._link, self._gather, self._responder = link, gather, responder
        self._queue: deque[Row | futures.Future[Reply]] = deque(maxlen=MOST_QUEUED)
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._host = socket.gethostname()
        self._last_sent = 0.0
        self._started = self._stopped = self._is_overdue = False

    def start(self) -> None:
        """Start the thread, unless it is already running."""
        if not self._started:
            self._started = True
            threading.Thread(target=self._serve, name="rlpatch-reporter", daemon=True).start()

    def send(self, *items: Row | futures.Future[Reply]) -> None:
        """Queue entries without waiting. A full queue drops its oldest, and counts them in `dropped`."""
        if not self._stopped:
            self.dropped += max(len(self._queue) + len(items) - MOST_QUEUED, 0)
            self._queue.extend(items)
            if self._wake.empty():
                self._wake.put(None)
            self.start()

    def ask(self, *entries: Row, wait_s: float) -> Reply:
        """Queue entries and return the reply, or an empty one after `wait_s`.

        After a timeout no call waits until the collector has answered, so a stuck collector costs one wait in all.
        """
        if self._stopped or self._is_overdue:
            self.send(*entries)
            return Reply()
        reply: futures.Future[Reply] = futures.Future()
        self.send(*entries, reply)
        if futures.wait([reply], wait_s).done:
            return reply.result()
        self._is_overdue = True
        return Reply()

    def flush(self, wait_s: float) -> Reply:
        """Wait for everything that is queued to be delivered, even after a timeout, and return the reply."""
        self._is_overdue = False
        return self.ask(wait_s=wait_s) if self._started else Reply()

    def stop(self, wait_s: float) -> Reply:
        """Flush, end the thread and close the link. Return the last reply."""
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
            waiting_replies = [item for item in items if isinstance(item, futures.Future)]
            reply = Reply()
            try:
                reply = self._deliver([item for item in items if isinstance(item, dict)], asked=bool(waiting_replies))
            except Exception as error:
                self._warn(f"the collector is gone ({type(error).__name__}); the record ends here")
                self._stopped, self.summary = True, {}
            self._is_overdue = False
            for future in waiting_replies:
                future.set_result(reply)

    def _deliver(self, entries: list[Row], asked: bool) -> Reply:
        """Send one delivery and wait for its reply. A process that warns also sends empty ones, to notice a failure."""
        responder = self._responder
        is_due = responder is not None and responder.is_due()
        entries = self._gather(asked, bool(entries) or is_due) + entries
        checking_in = self.speaks and (asked or time.monotonic() - self._last_sent > CHECK_IN_S)
        if not (entries or checking_in or is_due):
            return Reply()
        self._last_sent = time.monotonic()
        check_in = responder.check_in() if responder else None
        pending = self._link.send(Delivery(self._host, time.time(), entries, check_in))
        while not (pending.done() or futures.wait([pending], POLL_S).done):
            if self._stopped:
                return Reply()
            if time.monotonic() - self._last_sent > SILENCE_S:
                self._warn(f"the collector has not answered for {SILENCE_S:.0f} s; the record may have a gap")
        reply = pending.result()
        if responder:
            responder.hear(reply.request)
        self.summary = reply.summary or self.summary
        if reply.problem:
            self._warn(reply.problem)
        return reply

    def _warn(self, problem: str) -> None:
        if self.speaks and not self._stopped:
            warn_once("collector", f"{problem}. Training goes on.")
