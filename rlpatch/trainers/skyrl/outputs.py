"""SkyRL's loss starts from the logits. This cuts it in two, at the log-probs and the entropy of each token."""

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
    from torch import Tensor

WRAPPER = "skyrl.backends.skyrl_train.workers.megatron.megatron_model_wrapper"
FUNCTIONS = "skyrl.backends.skyrl_train.distributed.megatron.model_utils"
TO_LOG_PROBS = [
    f"from_parallel_{source}_to_logprobs{layout}"
    for source in ("logits", "hidden")
    for layout in ("", "_packed_sequences")
]


class _HasLogProbsError(BaseException):
    """Ends the loss as soon as it has them."""


def from_logits(loss: Loss, logits: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """Return the log-probs and the entropy of every token, padded, with their graphs."""
    import torch

    module, found = sys.modules[WRAPPER], list[Any]()

    def keep_and_stop(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
        found.append(compute(*args, **kwargs))
        raise _HasLogProbsError

    with contextlib.suppress(_HasLogProbsError), contextlib.ExitStack() as stack:
        for name in TO_LOG_PROBS:
            stack.enter_context(swapped(module, name, functools.partial(keep_and_stop, getattr(module, name))))
        loss(logits)
    result, data = found.pop(), loss.keywords["data"]  # type: ignore[attr-defined]
    if isinstance(result, tuple):  # a fused head gives both
        return result
    with torch.set_grad_enabled(config.algorithm.use_entropy_loss and torch.is_grad_enabled()):
        if data.get("packed_seq_params") is not None:
            return result, _unpacked(_entropy(logits, data, config)[0], data)
        actions = data["num_actions"]
        entropy = _entropy(logits[:, -actions - 1 : -1, :], data, config)
        return result, torch.nn.functional.pad(entropy, (result.shape[1] - entropy.shape[1], 0))


def _entropy(logits: Tensor, data: MicroBatch, config: Any) -> Any:
    """The loss has divided the logits by the temperature already. With a fused head they are hidden states."""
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
    """From this rank's packed tokens to SkyRL's left-padded rows, without each row's last token."""
    import torch

    state, starts = sys.modules["megatron.core.parallel_state"], data["packed_seq_params"].cu_seqlens_q_padded.long()
    if (ranks := state.get_context_parallel_world_size()) > 1:
        own = prefix_tree.own_places(starts.cpu().numpy(), state.get_context_parallel_rank(), ranks)
        values = values.new_zeros(int(starts[-1])).index_copy(0, torch.from_numpy(own).to(values.device), values)
        whole = values.detach().clone()
        torch.distributed.all_reduce(whole, group=state.get_context_parallel_group())
        values = values + (whole - values.detach())  # as in SkyRL, each rank has the gradient of its own tokens
    attended = data["attention_mask"].to(values.device).bool()
    places = starts[:-1, None].to(values.device) + attended.cumsum(-1) - 1
    return values[places.clamp(min=0)].where(attended, 0)[:, :-1]


def call_loss(loss: Loss, micro_batch: MicroBatch, log_probs: Tensor, entropy: Tensor) -> tuple[Any, ...]:
    """Run the loss from those on. Without packed parameters it takes its simplest way, which needs no real logits."""
    module, rows = sys.modules[WRAPPER], micro_batch["sequences"]
    data = micro_batch | {"packed_seq_params": None, "packed_targets": None, "lm_head_weight": None}
    with (
        swapped(module, "from_parallel_logits_to_logprobs", lambda *_, **__: log_probs),
        swapped(module, "vocab_parallel_entropy", lambda *_, **__: entropy[:, -data["num_actions"] :]),
    ):
        return loss(log_probs.new_zeros(*rows.shape, 1), data=data)
