"""Where verl reads logits, and where its FSDP models' logits are wrapped in a lazy tensor."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpatch.core import UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.seams import LogitsOps
from rlpatch.trainers.logits_readers import handled_by, parallel_entropy, parallel_log_probs, reader
from rlpatch.trainers.torch import is_compiling

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

PARALLEL = "verl.utils.megatron.tensor_parallel"
FUNCTIONAL = "verl.utils.torch_functional"


def _log_probs(ops: LogitsOps, logits: Tensor, labels: Tensor) -> Tensor | None:
    # Without flash-attn, verl keeps a softmax of 16-bit logits for backward, and not the logits themselves.
    has_flash = getattr(sys.modules[FUNCTIONAL], "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE", False)
    return ops.log_probs(logits, labels, None, copy=not has_flash and logits.element_size() == 2)


READERS = [
    reader(f"{PARALLEL}:vocab_parallel_log_probs_from_logits", "", "logits labels", parallel_log_probs),
    reader(f"{PARALLEL}:vocab_parallel_entropy", "", "vocab_parallel_logits", parallel_entropy),
    reader(f"{PARALLEL}:vocab_parallel_entropy_with_chunking", ">=0.9", "vocab_parallel_logits", parallel_entropy),
    reader(f"{FUNCTIONAL}:logprobs_from_logits", "", "logits labels", _log_probs),
]


def _on_fsdp(call: UpstreamCall, ops: LogitsOps, model: Module, config: object) -> object:
    """Run one micro-batch with the model's logits made lazy, and with verl's readers of them replaced."""

    def take_logits(_: object, __: object, output: Any) -> None:
        if getattr(output, "log_probs", None) is not None:
            ops.leave("a fused head is on")
        elif getattr(output, "logits", None) is not None:
            output.logits = ops.take(output.logits)

    with contextlib.ExitStack() as stack:
        stack.callback(model.register_forward_hook(take_logits).remove)
        if ops.is_taking:
            # Not sites: verl compiles this function, and a compiler must see neither a wrapper nor lazy logits.
            places = ((call.args[0], "compute_entropy_from_logits"), (sys.modules[FUNCTIONAL], "entropy_from_logits"))
            for owner, name in places:
                stack.enter_context(swapped(owner, name, _entropy_or(getattr(owner, name), ops)))
            stack.enter_context(swapped(config, "entropy_checkpointing", False))  # it would save nothing now
            nested: Any = sys.modules["torch.nested"]
            stack.enter_context(swapped(nested, "narrow", _narrow_or(nested.narrow, ops)))
        return call.proceed()


def _entropy_or(original: Callable[..., Any], ops: LogitsOps) -> Callable[..., Any]:
    """Return an entropy function that uses `ops` where it can, and otherwise `original`."""

    def replacement(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(logits, *args, **kwargs)
        result = ops.entropy(logits, None)
        return original(ops.real(logits), *args, **kwargs) if result is None else result

    return replacement


def _narrow_or(original: Callable[..., Any], ops: LogitsOps) -> Callable[..., Any]:
    """Return a `torch.nested.narrow` that slices lazy logits without computing them.

    The engines drop a padded batch's padding by `narrow`, `unbind` and `cat`, which would copy the logits.
    """

    def replacement(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        def real() -> Any:
            return original(ops.real(logits), *args, **kwargs)

        if is_compiling():
            return original(logits, *args, **kwargs)
        from_engine = sys._getframe(1).f_code.co_name == "prepare_model_outputs"  # others may want a whole tensor
        if (
            from_engine
            and ops.holds(logits)
            and len(args) == 3
            and args[0] == 1
            and all(hasattr(bounds, "tolist") for bounds in args[1:])
        ):
            spans = enumerate(zip(args[1].tolist(), args[2].tolist(), strict=True))
            return _Sequences([logits[index, start : start + length] for index, (start, length) in spans], real)
        return real()

    return replacement


class _Sequences:
    """Acts as a nested tensor whose `unbind` gives lazy slices. Any other use computes the real one."""

    def __init__(self, sequences: list[Tensor], real: Callable[[], Any]) -> None:
        self.unbind, self._real = lambda: sequences, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


from_fsdp_actor = handled_by(lambda call, ops: _on_fsdp(call, ops, call.args[0].actor_module, call.args[0].config))
from_fsdp_engine = handled_by(lambda call, ops: _on_fsdp(call, ops, call.args[0].module, call.args[0].engine_config))
