"""Where verl reads logits, and where its FSDP models hand them over."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from rlpatch.core import UpstreamCall
from rlpatch.core.bindings import swapped
from rlpatch.seams import Scorer
from rlpatch.trainers.logits_readers import handled_by, parallel_entropy, parallel_log_probs, reader
from rlpatch.trainers.torch import is_compiling

PARALLEL = "verl.utils.megatron.tensor_parallel"
FUNCTIONAL = "verl.utils.torch_functional"


def _log_probs(scorer: Scorer, logits: Any, labels: Any) -> Any:
    # Without flash-attn, verl keeps a softmax of 16-bit logits for backward, and not the logits themselves.
    has_flash = getattr(sys.modules[FUNCTIONAL], "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE", False)
    return scorer.log_probs(logits, labels, None, copy=not has_flash and logits.element_size() == 2)


READERS = [
    reader(f"{PARALLEL}:vocab_parallel_log_probs_from_logits", "", "logits labels", parallel_log_probs),
    reader(f"{PARALLEL}:vocab_parallel_entropy", "", "vocab_parallel_logits", parallel_entropy),
    reader(f"{PARALLEL}:vocab_parallel_entropy_with_chunking", ">=0.9", "vocab_parallel_logits", parallel_entropy),
    reader(f"{FUNCTIONAL}:logprobs_from_logits", "", "logits labels", _log_probs),
]


def _on_fsdp(call: UpstreamCall, scorer: Scorer, model: Any, config: Any) -> object:
    def hand_over(_: object, __: object, output: Any) -> None:
        if getattr(output, "log_probs", None) is not None:
            scorer.leave("a fused head is on")
        elif getattr(output, "logits", None) is not None:
            output.logits = scorer.take(output.logits)

    with contextlib.ExitStack() as stack:
        stack.callback(model.register_forward_hook(hand_over).remove)
        if scorer.is_taking:
            # Not sites: verl compiles the entropy function, and a compiler must see neither a wrapper nor a stand-in.
            places = ((call.args[0], "compute_entropy_from_logits"), (sys.modules[FUNCTIONAL], "entropy_from_logits"))
            for owner, name in places:
                stack.enter_context(swapped(owner, name, _entropy_or(getattr(owner, name), scorer)))
            stack.enter_context(swapped(config, "entropy_checkpointing", False))  # it would save nothing now
            nested: Any = sys.modules["torch.nested"]
            stack.enter_context(swapped(nested, "narrow", _narrow_or(nested.narrow, scorer)))
        return call.proceed()


def _entropy_or(own: Callable[..., Any], scorer: Scorer) -> Callable[..., Any]:
    def either(logits: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return own(logits, *args, **kwargs)
        result = scorer.entropy(logits, None)
        return own(scorer.real(logits), *args, **kwargs) if result is None else result

    return either


def _narrow_or(own: Callable[..., Any], scorer: Scorer) -> Callable[..., Any]:
    """The engines drop a padded batch's padding by `narrow`, `unbind` and `cat`, which copies the logits."""

    def either(logits: Any, *args: Any, **kwargs: Any) -> Any:
        def real() -> Any:
            return own(scorer.real(logits), *args, **kwargs)

        if is_compiling():
            return own(logits, *args, **kwargs)
        from_engine = sys._getframe(1).f_code.co_name == "prepare_model_outputs"  # others may want a whole tensor
        if (
            from_engine
            and scorer.holds(logits)
            and len(args) == 3
            and args[0] == 1
            and all(hasattr(a, "tolist") for a in args[1:])
        ):
            spans = enumerate(zip(args[1].tolist(), args[2].tolist(), strict=True))
            return _Sequences([logits[row, start : start + length] for row, (start, length) in spans], real)
        return real()

    return either


class _Sequences:
    def __init__(self, sequences: list[Any], real: Callable[[], Any]) -> None:
        self.unbind, self._real = lambda: sequences, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


from_fsdp_actor = handled_by(lambda call, by: _on_fsdp(call, by, call.args[0].actor_module, call.args[0].config))
from_fsdp_engine = handled_by(lambda call, by: _on_fsdp(call, by, call.args[0].module, call.args[0].engine_config))
