"""Tracebacks and fatal messages, from all the processes that write to one log."""

import re
from dataclasses import dataclass, field, replace

from rlpatch.tools.diagnose.crash import CANCELLED, CAUSES, Crash, Error, root_cause
from rlpatch.tools.diagnose.readers.tail import Tail
from rlpatch.tools.diagnose.readers.text import FINISHED, STEP

MOST_ERRORS, MOST_FRAMES, MOST_PROCESSES, LONGEST = 200, 200, 4096, 2000
MOST_INTERRUPTIONS = 20
TRACEBACK = "Traceback (most recent call last)"
# Text without any of these holds no error, and is passed over quickly.
_SIGNS = (
    *(TRACEBACK, 'File "', "Error executing job", "HYDRA_FULL_ERROR", "illed", "atchdog", "ut of memory", "slurm"),
    *("Out Of Memory", "No space left", "Segmentation fault", "Fatal Python error", "' failed", "A worker died"),
    *("Total training steps", "Final validation metrics", "Training done!"),
)
_PREFIX = re.compile(
    r"(?:\((?P<process>\w[\w.:]* pid=\d+[^()]{0,80}|raylet[^()]{0,80})\) ?|\[(?:rank|default)(?P<rank>\d{1,6})\]: ?"
    r"|\d{4}-\d\d-\d\d[ T][\d:.,]{8,20}Z? |\[\d{4}-\d\d-\d\d[ T][\d:.,]{8,20}Z?\] "
    r"|(?:ERROR|WARNING) [\d: -]{14} \[[\w./]+:\d+\] | {0,3}[\w.-]{0,40}\d: )*"
)
_RANK = re.compile(r"\[Rank (\d{1,6})\]")
_FRAME = re.compile(r'\s*(?:\| *)?File "([^"]{1,400})", line \d+, in (\S{1,100})')
_RAY_FRAME = re.compile(r"(?:ray\.exceptions\.RayTaskError\S*: )?ray::(?:\w+\.)?(\w+)\(\) \((pid=\d+(?:, ip=[^,)]+)?)")
_EXCEPTION = re.compile(r"(?:\w+\.)*_?[A-Z]\w*(?:(?<=Error|ption|rrupt)$|: )")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_CAUGHT = re.compile(r"Exception ignored|--- Logging error|Exception in thread|Error in atexit")
_STEP_SIGNS = ("step:", "Finished: 'step'", "iteration ", "time (ms) |", "global_step=")
_PLANNED = re.compile(r"Total training steps: (\d{1,15})")
_LOOP = re.compile(r"(trainer|main_ppo|main_base|training)\w*\.py:(fit|train|run|main_task|pretrain)$")
_WRITES_THE_END = re.compile(r"Error executing job with overrides|Job '[^']{1,100}' failed|\S*ChildFailedError")
_HYDRA = re.compile(r"Could not (override|append|find) |mismatched input |LexerNoViableAlt|Error parsing override")
# Lines that are an error by themselves. They end the job unless it is seen to go on.
_ALONE = re.compile(
    r"[1-9]\d* Workers \(tasks / actors\) killed due to memory pressure|killed due to the node running low"
    r"|Watchdog caught collective operation timeout|watchdog got stuck|oom[-_]kill event|^srun: .*Out Of Memory"
    rf"|{CANCELLED.pattern}|^Killed$|^\S+: line \d+: +\d+ (Killed|Segmentation fault|Aborted)"
    r"|^Segmentation fault|^Fatal Python error: (Seg|Abort|Bus)|^A worker died or was killed|^CUDA Error: out of memory"
)


@dataclass
class _Traceback:
    """The traceback that one process is printing, or printed last."""

    is_caught: bool = False
    frames: list[str] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)  # several if they are chained
    worker: str = ""
    is_open: bool = True  # its exception is still to come
    line: int = 0  # of its last frame


class ErrorLines:
    """Follows the errors in a log, to tell whether one of them killed the job.

    A step that follows an error shows that the job survived it, unless the driver itself said that it had ended.
    """

    def __init__(self) -> None:
        self.interruptions: list[Crash] = []  # starts that were ended from outside, and that another one followed
        self._line, self._has_trained = 0, False
        self._step: int | None = None
        self._step_logger = ""  # the process that logs the steps
        self._by_process: dict[str, _Traceback] = {}
        self._errors: list[Error] = []
        self._fatal: list[Error] = []
        self._is_lethal = False  # an error since the last step would end the job
        self._has_ended = False  # the driver has said that the job is over
        self._named: set[str] = set()  # processes in the driver's traceback
        self._last_line = ""
        self._earlier: Crash | None = None  # of a start before the latest
        self._last_planned: int | None = None
        self._has_finished = False
        self._tail = Tail()

    def feed(self, text: str) -> None:
        """Read the next whole lines. Text with no sign of an error is only searched for its last step."""
        if self._by_process or self._errors or any(sign in text for sign in _SIGNS):
            for line in text.split("\n")[:-1]:
                self._line += 1
                self._tail.add(f"{line}\n")
                self._read(line)
            return
        self._line += text.count("\n")
        at = max(map(text.rfind, _STEP_SIGNS))
        while at >= 0 and not STEP.search(line := _line_at(text, at), 0, 400):
            at = max(text.rfind(sign, max(at - 100_000, 0), at) for sign in _STEP_SIGNS)
        after_step = text.index("\n", at) + 1 if at >= 0 else 0
        if after_step:
            self._tail.add(text[:after_step])
            self._read_step(line)
        self._tail.add(text[after_step:])

    def _read_step(self, line: str) -> bool:
        """Return whether the line logs a step. If so, forget the errors that the job has survived."""
        if not (step := STEP.search(line, 0, 400)):
            return False
        process = "".join(re.findall(r"pid=\d+", line[: step.start()])[:1])
        if self._has_ended and process in self._named - {self._step_logger}:
            self._has_trained, self._step = True, int(step[1] or step[2] or 0) or None
            return True  # its errors were written out before its steps
        if self._has_ended and (process != self._step_logger or not process):
            crash = self.crash()
            self._earlier = replace(crash, was_restarted=True) if crash else None
        elif self._has_ended:
            return True
        elif any(error.is_from_outside for error in self._errors) and len(self.interruptions) < MOST_INTERRUPTIONS:
            crash = self.crash()
            if crash and crash.first.is_from_outside:
                self.interruptions.append(replace(crash, was_restarted=True))
        self._has_trained, self._step, self._step_logger = True, int(step[1] or step[2] or 0) or None, process
        self._errors, self._fatal, self._named, self._is_lethal, self._has_ended = [], [], set(), False, False
        self._tail.end_step()
        # A stack that was only printed never gets an exception.
        recent = self._line - MOST_FRAMES
        self._by_process = {
            name: trace for name, trace in self._by_process.items() if trace.is_open and trace.line > recent
        }
        return True

    def _read(self, line: str) -> None:
        if self._read_step(line):
            return
        if planned := _PLANNED.search(line, 0, 400):
            self._last_planned, self._has_finished = int(planned[1]), False
        self._has_finished |= bool(FINISHED.search(line, 0, 400))
        # A progress bar leaves its line open, and the next output follows on it.
        line = line[:LONGEST] if "%|" not in line else line.rpartition("it]")[2].rpartition("/s]")[2][:LONGEST]
        prefix = _PREFIX.match(line)
        assert prefix  # it may be empty
        body, process = line[prefix.end() :].rstrip(), prefix["process"] or ""
        rank = prefix["rank"] or "".join(_RANK.findall(body[:200])[:1])
        writer, here = f"{process} {prefix['rank'] or ''}".strip(), Error(self._line, body, (), _number(rank), process)
        if not self._read_traceback(writer, here):
            if _ALONE.search(body):
                self._add(here)
                self._is_lethal = True
            elif not process and _WRITES_THE_END.match(body):
                self._has_ended = True
                self._add(replace(here, text=body[:200]))
            elif not process and "HYDRA_FULL_ERROR" in body and not self._fatal:
                self._has_ended, self._fatal = True, [replace(here, text=self._last_line or body)]
        if body and (_HYDRA.match(body) or not _HYDRA.match(self._last_line)):
            self._last_line = body

    def _read_traceback(self, writer: str, here: Error) -> bool:
        """Return whether the line is part of a traceback. If so, add it to the one that `writer` is printing."""
        body, trace = here.text, self._by_process.get(writer)
        frame, ray_frame = _FRAME.match(body), _RAY_FRAME.match(body)
        if body.startswith(_CHAINED) and trace:
            trace.is_open = True
        elif TRACEBACK in body or frame or ray_frame:
            if not (trace and trace.is_open) and len(self._by_process) < MOST_PROCESSES:
                trace = self._by_process[writer] = _Traceback(bool(_CAUGHT.search(self._last_line + body)))
            if trace is None:
                return True
            trace.line = here.line
            if frame:
                trace.frames[MOST_FRAMES - 1 :] = [f"{frame[1]}:{frame[2]}"]
            elif ray_frame:
                trace.frames[MOST_FRAMES - 1 :] = [f":{ray_frame[1]}"]
                trace.worker = ray_frame[2]
                if len(self._named) < MOST_PROCESSES:
                    self._named.add(ray_frame[2].partition(",")[0])
        elif trace and trace.is_open and _EXCEPTION.match(body.removeprefix("| ")):
            trace.is_open = False
            self._end(trace, replace(here, process=trace.worker or here.process), in_driver=not here.process)
        elif trace and trace.errors and body and not trace.is_open and _names_a_cause(body):
            self._end(trace, replace(here, process=trace.errors[-1].process), in_driver=not here.process)
        else:
            return False
        return True

    def _end(self, trace: _Traceback, error: Error, *, in_driver: bool) -> None:
        """Close a traceback with its exception, and note whether the job dies of it."""
        frames = tuple(trace.frames)
        trace.errors = [replace(chained, frames=frames) for chained in (*trace.errors[-5:], error)]
        if trace.is_caught:
            return
        self._add(trace.errors[-1])
        in_loop, from_top = any(map(_LOOP.search, frames)), any(frame.endswith(":<module>") for frame in frames[:4])
        is_from_worker = bool(trace.worker) or error.text.startswith("ray.exceptions.")
        if in_loop or (in_driver and (from_top or is_from_worker or self._has_ended)):
            if all(earlier.is_echo for earlier in self._fatal) or self._fatal[0].line == trace.errors[0].line:
                self._fatal = trace.errors
            self._has_ended |= in_driver and from_top and is_from_worker
        self._is_lethal |= bool(self._fatal) or error.cause != "error"

    def _add(self, error: Error) -> None:
        if len(self._errors) < MOST_ERRORS or (error.cause != "error" and len(self._errors) < 2 * MOST_ERRORS):
            self._errors.append(error)

    @property
    def _is_done(self) -> bool:
        """Return whether training finished. Workers often die noisily while a finished job is taken down."""
        return self._has_finished or (self._step is not None and self._step == self._last_planned)

    def crash(self) -> Crash | None:
        """Return the crash that ended the job or an earlier start of it, if there was one."""
        if self._is_done or not (self._has_ended or self._is_lethal):
            return self._earlier
        first = root_cause(self._errors, self._fatal)
        phase = first.phase or next(
            (error.phase for error in (*self._fatal, *self._errors) if error.is_echo and error.phase), None
        )
        # The driver's copy of an error has no rank, but the rank may have printed its own.
        rank = next(
            (error.rank for error in (first, *self._errors) if error.text == first.text and error.rank is not None),
            None,
        )
        others = sum(error.text != first.text and bool(error.frames or error.process) for error in self._errors)
        return Crash(
            replace(first, rank=rank), phase, self._step, self._has_trained, others, ending=self._tail.ending(first)
        )

    def last_unexplained(self) -> Error | None:
        """Return an error in the model's own work that no step follows. The job may have caught it."""
        errors = [] if self._is_done else self._errors
        return next((error for error in errors if error.phase not in (None, "reward", "validation")), None)


def _names_a_cause(text: str) -> bool:
    """Return whether this is a later line of an error's message, on which NCCL or Ray gives the cause."""
    return text.startswith(("Cuda failure", "Last error", "Task was killed", "The actor is dead")) and any(
        pattern.search(text) for pattern in CAUSES.values()
    )


def _line_at(text: str, at: int) -> str:
    return text[text.rfind("\n", 0, at) + 1 : text.index("\n", at)]


def _number(text: str) -> int | None:
    return int(text) if text else None
