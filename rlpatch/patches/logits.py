"""Compute log-probs and entropy together, in chunks, and write their gradient over the logits.

Why: the trainers cast, clone and exponentiate the whole logits tensor, which is the largest in the job,
so their peak is several times its size. They get a stand-in on which those steps are only noted.
Remove when: a fused head is the default, and handles every loss.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rlpatch.core import Call, LivePatch, Option, Outcome, Patch, Seam, State
from rlpatch.core.messages import warn_once
from rlpatch.patches import job_group


@dataclass
class LogitsScorer:
    deferred: Any = None  # rlpatch.ops.deferred, from the first pass on
    no_kernel: str | None = None
    in_pass: bool = False
    scored: int = 0
    absence: str = "the model hands over no logits: a fused head is on, or it is not a GPT model"
    other_readers: dict[bool, str] = field(default_factory=dict)  # by whether gradients are on

    @property
    def is_taking(self) -> bool:
        return self.in_pass and sys.modules["torch"].is_grad_enabled() not in self.other_readers

    def take(self, logits: Any, group: Any) -> Any:
        torch = sys.modules["torch"]
        if not self.is_taking or type(logits) is not torch.Tensor or logits.is_nested:
            return logits
        return self.deferred.defer(logits, group, functools.partial(self._stand_down, torch.is_grad_enabled()))

    def leave(self, reason: str) -> None:
        self.absence = reason

    def holds(self, tensor: object) -> bool:
        return bool(self.deferred.is_deferred(tensor))

    def real(self, tensor: Any) -> Any:
        return self.deferred.real(tensor)

    def padded(self, logits: Any, place: Callable[[Any], Any]) -> Any:
        return self.deferred.padded(logits, place)

    def log_probs(self, logits: Any, labels: Any) -> Any:
        result = self.deferred.log_probs(logits, labels)
        self.scored += result is not None
        return result

    def entropy(self, logits: Any) -> Any:
        return self.deferred.entropy(logits)

    def _stand_down(self, training: bool, operation: str) -> None:
        passes = "training" if training else "log-prob"
        self.other_readers[training] = reason = f"something else reads the logits in {passes} passes (by {operation})"
        warn_once("logits", f"logits stands down: {reason}")


@contextlib.contextmanager
def model_pass(call: Call) -> Iterator[None]:
    scorer: LogitsScorer = call.live.state
    if scorer.deferred is None:
        _prepare(scorer, bool(call.live.options["kernel"]))
    outer, scorer.in_pass = scorer.in_pass, True
    try:
        yield
    finally:
        scorer.in_pass = outer


def _prepare(scorer: LogitsScorer, kernel: bool) -> None:
    """Every rank is here, including those whose stage makes no logits, so all decide on the kernel together."""
    backend, deferred = (importlib.import_module(f"rlpatch.ops.{name}") for name in ("backend", "deferred"))
    if not kernel:
        backend.choice.refusal = "logits.kernel is off"
    scorer.no_kernel = backend.settle(job_group.compute_device(), job_group.world())
    deferred.check(job_group.compute_device())  # here, a failure leaves the trainer's own code in place
    scorer.deferred = deferred


def make_or_read(call: Call) -> object:
    scorer: LogitsScorer = call.live.state
    return call.facts(scorer) if scorer.in_pass else call.proceed()


def start(live: LivePatch) -> None:
    live.state = LogitsScorer()


def describe(live: LivePatch, applied: Outcome) -> Outcome:
    scorer: LogitsScorer = live.state
    if scorer.other_readers:
        return replace(applied, state=State.UNSUPPORTED, reason="; ".join(scorer.other_readers.values()))
    if scorer.scored:
        how = f"in plain torch, as {scorer.no_kernel}" if scorer.no_kernel else "by the Triton kernel"
        return replace(applied, reason=f"log-probs and entropy are computed {how}")
    if scorer.deferred:
        return replace(applied, state=State.NOT_NEEDED, reason=scorer.absence)
    return replace(applied, state=State.PENDING, reason="no batch has gone through a model in this process")


PATCH = Patch(
    "logits",
    "Log-probs and entropy need almost no memory beyond the logits",
    options={"kernel": Option(True, "use the Triton kernel on a GPU, once it has agreed with plain torch")},
    wraps={Seam.LOGITS: make_or_read},
    around={Seam.PASS: model_pass},
    start=start,
    describe=describe,
)
