"""Compute log-probs and entropy together, in chunks, and write their gradient over the logits.

Why: the trainers cast, clone and exponentiate the whole logits tensor, which is the largest in the job,
so their peak is several times its size. They get a lazy tensor, which only records those steps.
Remove when: a fused head is the default, and handles every loss.

Ranks vote once, before the first pass. After that, each request for log-probs or entropy makes the same one
collective on every rank, whether it is given a lazy tensor or a real one, and even where the patch has failed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Act, Call, Decision, LivePatch, NotNeeded, Option, Options, Outcome, Patch, State
from rlpatch.core.hook import give_up
from rlpatch.core.messages import warn_once
from rlpatch.job import UNKNOWN_WORKERS, Job
from rlpatch.telemetry import process_group
from rlpatch.telemetry.device import cuda_in_use

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup


@dataclass
class ChunkedLogProbs:
    """The patch's state, which implements `rlpatch.seams.LogitsOps`."""

    live: LivePatch[ChunkedLogProbs] = field(init=False, repr=False)
    deferred: Any = None  # rlpatch.ops.deferred, once the ranks have agreed
    in_pass: bool = False
    taken: int = 0  # logits that were made lazy
    computed: int = 0  # requests for log-probs or entropy
    why_no_logits: str = "the model hands over no logits: a fused head is on, or it is not a GPT model"
    other_readers: dict[bool, str] = field(default_factory=dict)  # by whether gradients are on

    @property
    def is_taking(self) -> bool:
        """Return whether a pass is under way in which logits may be made lazy."""
        # Compiled code would be compiled again for every lazy tensor.
        reader = self.other_readers.get(sys.modules["torch"].is_grad_enabled())
        return (
            self.in_pass and self.live.why_off is None and not self.live.is_paused and reader != self.deferred.COMPILER
        )

    def take(self, logits: Tensor) -> Tensor:
        """Return a lazy tensor for these logits, or the logits themselves if they do not suit one."""
        with self._catching("taking the logits"):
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
        """Record why the model gave no logits."""
        self.why_no_logits = reason

    def holds(self, tensor: object) -> bool:
        """Return whether this is a lazy tensor that has not been computed."""
        return bool(self.deferred.is_deferred(tensor))

    def real(self, tensor: Tensor) -> Tensor:
        """Compute a lazy tensor, and return any other as it is."""
        return self.deferred.real(tensor)

    def padded(self, logits: Tensor, place: Callable[[Tensor], Tensor]) -> Tensor:
        """Return lazy logits with the padding that `place` would add."""
        return self.deferred.padded(logits, place)

    def log_probs(
        self, logits: Tensor, labels: Tensor, group: ProcessGroup | None, *, copy: bool = False
    ) -> Tensor | None:
        """Return the labels' log-probs, after one collective in `group`, or None for tensors that do not suit."""
        if not self.deferred.suits(logits, labels):
            return None
        dist, width = sys.modules["torch.distributed"], logits.shape[-1]
        rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        stats = self._softmax_stats(logits, labels.long() - rank * width, copy=copy)
        return stats.join(group).log_probs(labels, ranks * width)

    def entropy(self, logits: Tensor, group: ProcessGroup | None) -> Tensor | None:
        """Return each token's entropy, after one collective in `group`, or None for tensors that do not suit."""
        if not self.deferred.suits(logits):
            return None
        return self._softmax_stats(logits, None, copy=False).join(group).entropy()

    def _softmax_stats(self, logits: Tensor, columns: Tensor | None, *, copy: bool) -> Any:
        """Return the softmax statistics of this rank's slice of the vocabulary."""
        self.computed += 1
        if self.holds(logits):
            with self._catching("computing log-probs from a lazy tensor"):
                return self.deferred.softmax_stats(logits, columns, copy)
        return self.deferred.softmax_stats(self.real(logits), columns, copy)

    @contextlib.contextmanager
    def _catching(self, where: str) -> Iterator[None]:
        """Turn the patch off on an error in the block, which would otherwise pass for an error of upstream's."""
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
    """Forecast whether a job has logits to save memory on. A running job acts on whatever logits it meets."""
    if not job.has_known_workers:
        return UNKNOWN_WORKERS
    if job.fused_head and not job.reference_lacks_fused_head:
        return NotNeeded("a fused head is on")
    return Act("it computes log-probs and entropy in chunks")


@contextlib.contextmanager
def model_pass(call: Call[seams.Pass, ChunkedLogProbs]) -> Iterator[None]:
    """Let the model's logits be made lazy during this pass.

    The ranks agree to that in their first pass, which all of them run, even stages that make no logits.
    """
    ops = call.state
    if ops.deferred is None:
        backend, deferred = (importlib.import_module(f"rlpatch.ops.{name}") for name in ("backend", "deferred"))
        if not call.live.options["kernel"]:
            backend.choice.refusal = "logits.kernel is off"
        deferred.check(process_group.compute_device())
        with call.commit():
            ops.deferred = deferred
    outer, ops.in_pass = ops.in_pass, True
    try:
        with call.facts.hook_logits(call.facts.modules, ops):
            yield
    finally:
        ops.in_pass = outer


def take_logits(call: Call[Callable[[seams.LogitsOps], object], ChunkedLogProbs]) -> object:
    """Run a function that makes or reshapes logits so that they stay lazy, if a pass is under way."""
    ops = call.state
    return call.facts(ops) if ops.in_pass else call.proceed()


def compute_log_probs(call: Call[Callable[[seams.LogitsOps], object], ChunkedLogProbs]) -> object:
    """Compute log-probs or entropy in the trainer's place, once the ranks have agreed to."""
    ops = call.state
    if ops.deferred is None:
        return call.proceed()
    with call.no_fallback():
        return call.answer(call.facts(ops))


def start(live: LivePatch[ChunkedLogProbs]) -> None:
    """Let the state see whether its patch is off or paused."""
    live.state.live = live


def describe(live: LivePatch[ChunkedLogProbs], applied: Outcome) -> Outcome:
    """Report which kernel ran, and where the trainer's own copies of the logits remain."""
    ops = live.state
    if ops.computed:
        refusal = sys.modules["rlpatch.ops.backend"].choice.refusal or (None if cuda_in_use() else "there is no GPU")
        how = f"in plain torch, as {refusal}" if refusal else "by the Triton kernel"
        costs = (
            [_reading(training, operation) for training, operation in ops.other_readers.items()]
            if ops.taken
            else ["the model hands over no logits"]
        )
        copies = f"; the trainer's copies remain where {' and '.join(costs)}" if costs else ""
        return replace(applied, reason=f"log-probs and entropy are computed {how}{copies}")
    if ops.deferred:
        return replace(applied, state=State.NOT_NEEDED, reason=ops.why_no_logits)
    return replace(applied, state=State.PENDING, reason="no batch has gone through a model in this process")


PATCH = Patch(
    "logits",
    "Log-probs and entropy need almost no memory beyond the logits",
    options={"kernel": Option(True, "use the Triton kernel on a GPU, once it has agreed with plain torch")},
    wraps={**seams.LOGITS.to(take_logits), **seams.SOFTMAX.to(compute_log_probs)},
    around=seams.PASS.to(model_pass),
    decide=decide,
    state=ChunkedLogProbs,
    start=start,
    describe=describe,
    is_collective=True,
    fallback=seams.SOFTMAX.to(compute_log_probs),
)
