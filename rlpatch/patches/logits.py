"""Compute log-probs and entropy together, in chunks, and write their gradient over the logits.

Why: the trainers cast, clone and exponentiate the whole logits tensor, which is the largest in the job,
so their peak is several times its size. They get a stand-in on which those steps are only noted.
Remove when: a fused head is the default, and handles every loss.

Ranks vote once, before the first pass. After that, each request for log-probs or entropy makes the same one
collective on every rank, whether it is given a stand-in or a real tensor, and even where the patch has failed.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rlpatch import seams
from rlpatch.core import Act, Call, Decision, LivePatch, NotNeeded, Option, Options, Outcome, Patch, State
from rlpatch.core.hook import give_up
from rlpatch.core.messages import warn_once
from rlpatch.job import UNKNOWN_WORKERS, Job
from rlpatch.telemetry import process_group
from rlpatch.telemetry.device import cuda_in_use


@dataclass
class LogitsScorer:
    live: "LivePatch[LogitsScorer]" = field(init=False, repr=False)
    deferred: Any = None  # rlpatch.ops.deferred, once the ranks have agreed
    in_pass: bool = False
    taken: int = 0
    scored: int = 0
    absence: str = "the model hands over no logits: a fused head is on, or it is not a GPT model"
    other_readers: dict[bool, str] = field(default_factory=dict)  # by whether gradients are on

    @property
    def is_taking(self) -> bool:
        # Compiled code would be compiled again for every stand-in.
        reader = self.other_readers.get(sys.modules["torch"].is_grad_enabled())
        return (
            self.in_pass and self.live.why_off is None and not self.live.is_paused and reader != self.deferred.COMPILER
        )

    def take(self, logits: Any) -> Any:
        with self._or_else("taking the logits"):
            if not self.is_taking or self.holds(logits):
                return logits
            if not self.deferred.suits(logits):
                self.leave("the logits are not a plain tensor on a GPU or CPU, so the trainer's own operation stays")
            elif logits.shape[-1] > 1:  # a critic's values are not logits
                self.taken += 1
                on_read = functools.partial(self._note_reader, sys.modules["torch"].is_grad_enabled())
                return self.deferred.defer(self.real(logits), on_read)
        return logits

    def leave(self, reason: str) -> None:
        self.absence = reason

    def holds(self, tensor: object) -> bool:
        return bool(self.deferred.is_deferred(tensor))

    def real(self, tensor: Any) -> Any:
        return self.deferred.real(tensor)

    def padded(self, logits: Any, place: Callable[[Any], Any]) -> Any:
        return self.deferred.padded(logits, place)

    def log_probs(self, logits: Any, labels: Any, group: Any, copy: bool = False) -> Any:
        if not self.deferred.suits(logits, labels):
            return None
        dist, width = sys.modules["torch.distributed"], logits.shape[-1]
        rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        return self._share(logits, labels.long() - rank * width, copy).join(group).log_probs(labels, ranks * width)

    def entropy(self, logits: Any, group: Any) -> Any:
        return self._share(logits, None, False).join(group).entropy() if self.deferred.suits(logits) else None

    def _share(self, logits: Any, columns: Any, copy: bool) -> Any:
        self.scored += 1
        if self.holds(logits):
            with self._or_else("scoring a stand-in"):
                return self.deferred.share(logits, columns, copy)
        return self.deferred.share(self.real(logits), columns, copy)

    @contextlib.contextmanager
    def _or_else(self, where: str) -> Iterator[None]:
        """For work inside upstream's call, where an error would be taken for upstream's own."""
        try:
            yield
        except Exception as error:
            give_up(self.live, where, error)

    def _note_reader(self, training: bool, operation: str) -> None:
        self.other_readers[training] = operation
        warn_once("logits", f"logits saves less memory: {_reading(training, operation)}")


def _reading(training: bool, operation: str) -> str:
    return f"something else reads the logits in {'training' if training else 'log-prob'} passes (by {operation})"


def decide(job: Job, _: Options) -> Decision:
    """A running job needs no answer to act on: it scores whatever logits the trainer asks it to."""
    if not job.has_known_workers:
        return UNKNOWN_WORKERS
    if job.fused_head and not job.reference_lacks_fused_head:
        return NotNeeded("a fused head is on")
    return Act("it computes log-probs and entropy in chunks")


@contextlib.contextmanager
def model_pass(call: Call[seams.Pass, LogitsScorer]) -> Iterator[None]:
    """Every rank is here, including those whose stage makes no logits."""
    scorer = call.state
    if scorer.deferred is None:
        backend, deferred = (importlib.import_module(f"rlpatch.ops.{name}") for name in ("backend", "deferred"))
        if not call.live.options["kernel"]:
            backend.choice.refusal = "logits.kernel is off"
        deferred.check(process_group.compute_device())
        with call.commit():
            scorer.deferred = deferred
    outer, scorer.in_pass = scorer.in_pass, True
    try:
        with call.facts.handing_over(call.facts.modules, scorer):
            yield
    finally:
        scorer.in_pass = outer


def hand_over(call: Call[Callable[[seams.Scorer], object], LogitsScorer]) -> object:
    scorer = call.state
    return call.facts(scorer) if scorer.in_pass else call.proceed()


def score(call: Call[Callable[[seams.Scorer], object], LogitsScorer]) -> object:
    scorer = call.state
    if scorer.deferred is None:
        return call.proceed()
    with call.bound():
        return call.answer(call.facts(scorer))


def start(live: LivePatch[LogitsScorer]) -> None:
    live.state.live = live


def describe(live: LivePatch[LogitsScorer], applied: Outcome) -> Outcome:
    scorer = live.state
    if scorer.scored:
        refusal = sys.modules["rlpatch.ops.backend"].choice.refusal or (None if cuda_in_use() else "there is no GPU")
        how = f"in plain torch, as {refusal}" if refusal else "by the Triton kernel"
        costs = (
            [_reading(*each) for each in scorer.other_readers.items()]
            if scorer.taken
            else ["the model hands over no logits"]
        )
        copies = f"; the trainer's copies remain where {' and '.join(costs)}" if costs else ""
        return replace(applied, reason=f"log-probs and entropy are computed {how}{copies}")
    if scorer.deferred:
        return replace(applied, state=State.NOT_NEEDED, reason=scorer.absence)
    return replace(applied, state=State.PENDING, reason="no batch has gone through a model in this process")


PATCH = Patch(
    "logits",
    "Log-probs and entropy need almost no memory beyond the logits",
    options={"kernel": Option(True, "use the Triton kernel on a GPU, once it has agreed with plain torch")},
    wraps={**seams.LOGITS.to(hand_over), **seams.SCORE.to(score)},
    around=seams.PASS.to(model_pass),
    decide=decide,
    state=LogitsScorer,
    start=start,
    describe=describe,
    together=True,
    rescue=seams.SCORE.to(score),
)
