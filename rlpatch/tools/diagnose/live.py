"""Run the detectors during training: in a background thread, seldom, and on a bounded history."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from rlpatch.core.messages import warn_once
from rlpatch.core.outcome import Outcome
from rlpatch.telemetry.rows import printable
from rlpatch.telemetry.run import Process, Run, Step
from rlpatch.tools.diagnose.packed_steps import PackedStep

FIRST_CHECK = 20  # steps
CHECK_EVERY = 10  # steps, or a tenth of the history if that is more
MOST_STEPS, FEWEST_KEPT = 2000, 200  # in the history
MOST_CELLS = 250_000  # steps times processes
IDLE_TIMES = 200  # after a check, the watcher rests this many times the CPU time that the check took


class Watcher:
    """Warns once of each kind of fault, when two checks in a row have found it."""

    def __init__(self, record: str) -> None:
        self._record = record
        self._history: deque[PackedStep] = deque()
        self._places: dict[str, int] = {}
        self._until_check, self._rest_until = FIRST_CHECK, 0.0
        self._seen: set[str] = set()

    def __call__(self, run: Run, step: Step) -> threading.Thread | None:
        """Add a finished step to the history. If a check is due, start it and return its thread."""
        self._history.append(PackedStep(step, self._places))
        while len(self._history) > min(MOST_STEPS, max(FEWEST_KEPT, MOST_CELLS // len(self._places))):
            self._history.popleft()
        self._until_check -= 1
        if self._until_check > 0 or time.monotonic() < self._rest_until:
            return None
        self._until_check, self._rest_until = max(CHECK_EVERY, len(self._history) // 10), float("inf")
        processes = {name: replace(process) for name, process in run.processes.items()}
        history = (list(self._history), dict(self._places), processes, run.patches())
        thread = threading.Thread(target=self._check, args=history, name="rlpatch-diagnose", daemon=True)
        thread.start()
        return thread

    def _check(
        self,
        packed: list[PackedStep],
        places: dict[str, int],
        processes: Mapping[str, Process],
        patches: dict[str, Outcome],
    ) -> None:
        try:
            from rlpatch.tools.diagnose.readers.record import table_of
            from rlpatch.tools.diagnose.verdict import diagnose

            began = time.thread_time()
            findings = diagnose(table_of(packed, places, processes, patches)).as_dict()["findings"]
        except Exception as error:  # `_rest_until` stays infinite, so this was the last check
            warn_once("diagnose", f"live diagnosis has stopped ({error!r}). Training and the record go on.")
            return
        faults = {finding["kind"]: finding for finding in reversed(findings) if finding["fault"]}
        for kind in faults.keys() & self._seen:
            text = f"{kind}: {faults[kind]['message']} {faults[kind]['fix']} See `rlpatch diagnose {self._record}`."
            warn_once(f"diagnose {kind}", printable(text))
        self._seen = set(faults)
        self._rest_until = time.monotonic() + IDLE_TIMES * (time.thread_time() - began)
