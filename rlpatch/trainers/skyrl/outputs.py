"""Split SkyRL's loss in two: from the logits to each token's log-prob and entropy, and from there on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from rlpatch.batching import prefix_tree
from rlpatch.batching.interfaces import Loss, MicroBatch
from rlpatch.core.bindings import swapped

if TYPE_CHECKING:
    from skyrl.train.config import TrainerConfig
    from torch import Tensor

WRAPPER = "skyrl.backends.skyrl_train.workers.megatron.megatron_model_wrapper"
FUNCTIONS = "skyrl.backends.skyrl_train.distributed.megatron.model_utils"
TO_LOG_PROBS = [
    f"from_parallel_{source}_to_logprobs{layout}"
    for source in ("logits", "hidden")
    for layout in ("", "_packed_sequences")
]


class _HasLogProbsError(BaseException):
    """Stops the loss as soon as it has computed the log-probs."""


def from_logits(loss: Loss, logits: Tensor, config: TrainerConfig) -> tuple[Tensor, Tensor]:
    """Return the log-probs and the entropy of every token, padded, with their graphs."""
    import torch

    module, captured = sys.modules[WRAPPER], list[Any]()

    def keep_and_stop(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
        captured.append(compute(*args, **kwargs))
        raise _HasLogProbsError

    with contextlib.suppress(_HasLogProbsError), contextlib.ExitStack() as stack:
        for name in TO_LOG_PROBS:
            stack.enter_context(swapped(module, name, functools.partial(keep_and_stop, getattr(module, name))))
        loss(logits)
    result, data = captured.pop(), loss.keywords["data"]  # type: ignore[attr-defined]
    if isinstance(result, tuple):  # a fused head gives both
        return result
    with torch.set_grad_enabled(config.algorithm.use_entropy_loss and torch.is_grad_enabled()):
        if data.get("packed_seq_params") is not None:
            return result, _unpacked(_entropy(logits, data, config)[0], data)
        actions = data["num_actions"]
        entropy = _entropy(logits[:, -actions - 1 : -1, :], data, config)
        return result, torch.nn.functional.pad(entropy, (result.shape[1] - entropy.shape[1], 0))


def _entropy(logits: Tensor, data: MicroBatch, config: TrainerConfig) -> Tensor:
    """Return each token's entropy, by SkyRL's own functions.

    The loss has divided the logits by the temperature already. With a fused head they are hidden states.
    """
    functions = sys.modules[FUNCTIONS]
    if (weight := data.get("lm_head_weight")) is not None:
        group = sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group()
        options = {"chunk_size": config.logprobs_chunk_size, "temperature": config.algorithm.temperature}
        return functions._fused_vocab_parallel_entropy_from_hidden(logits, weight, group, **options)
    if "chunk_size" not in inspect.signature(functions.vocab_parallel_entropy).parameters:
        return functions.vocab_parallel_entropy(logits)
    return functions.vocab_parallel_entropy(
        logits, config.vocab_entropy_chunk_size, config.vocab_entropy_chunk_memory_mb
    )


def _unpacked(values: Tensor, data: MicroBatch) -> Tensor:
    """Convert values for this rank's packed tokens to SkyRL's left-padded layout, without each sample's last."""
    import torch

    state, starts = sys.modules["megatron.core.parallel_state"], data["packed_seq_params"].cu_seqlens_q_padded.long()
    if (ranks := state.get_context_parallel_world_size()) > 1:
        local = prefix_tree.local_positions(starts.cpu().numpy(), state.get_context_parallel_rank(), ranks)
        values = values.new_zeros(int(starts[-1])).index_copy(0, torch.from_numpy(local).to(values.device), values)
        whole = values.detach().clone()
        torch.distributed.all_reduce(whole, group=state.get_context_parallel_group())
        values = values + (whole - values.detach())  # as in SkyRL, each rank has the gradient of its own tokens
    attended = data["attention_mask"].to(values.device).bool()
    positions = starts[:-1, None].to(values.device) + attended.cumsum(-1) - 1
    return values[positions.clamp(min=0)].where(attended, 0)[:, :-1]


def call_loss(loss: Loss, micro_batch: MicroBatch, log_probs: Tensor, entropy: Tensor) -> tuple[Any, ...]:
    """Run the second part of the loss, on these log-probs and this entropy.

    Without packed parameters the loss takes its simplest branch, which needs no real logits.
    """
    module, sequences = sys.modules[WRAPPER], micro_batch["sequences"]
    data = micro_batch | {"packed_seq_params": None, "packed_targets": None, "lm_head_weight": None}
    with (
        swapped(module, "from_parallel_logits_to_logprobs", lambda *_, **__: log_probs),
        swapped(module, "vocab_parallel_entropy", lambda *_, **__: entropy[:, -data["num_actions"] :]),
    ):
        return loss(log_probs.new_zeros(*sequences.shape, 1), data=data)
