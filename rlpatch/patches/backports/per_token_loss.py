"""Give Megatron the token count that `calculate_per_token_loss` needs.

Why: under that setting Megatron sums the gradients of all DP and CP ranks, multiplies the router's losses by their
tokens, and at the end divides by the token count that the loss returned. verl returns none before 0.9. So its policy
gradient is DP x CP times too large, and the router's about as many times as the mini-batch has tokens (verl#6609).
Megatron-Bridge turns the setting on by itself for Qwen's vision models under CP.
Remove when: the oldest supported verl has PR 6836.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Call
from rlpatch.core.messages import warn_once
from rlpatch.core.votes import Max, Sum
from rlpatch.patches.backports.state import Backports

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

    from rlpatch.batching.interfaces import Loss

DONE = "corrected the gradient under calculate_per_token_loss"
WARNING = (
    "this verl gives Megatron no token count under calculate_per_token_loss, which inflates the gradient (verl#6609). "
    "backports gives it one, so gradients differ from stock's"
)
NOT_CORRECTED = (
    "this verl gives Megatron no token count under calculate_per_token_loss, which inflates the gradient (verl#6609). "
    "backports leaves that as it is, since {} is edited and may already allow for it"
)


@dataclass
class TokenCount:
    """Turns the losses of one schedule from means into sums over tokens, with the count that Megatron divides by."""

    state: Backports
    scale: float
    unreported: int  # Megatron adds up the counts of all micro-batches on all DP and CP ranks, so one has them all
    warns: bool
    edited_loss: str | None

    def added_to(self, loss: Loss) -> Loss:
        """Return a loss that gives the count too. One that already gives a count keeps its result."""

        def loss_with_count(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            result = loss(*args, **kwargs)
            if len(result) != 2:
                return result
            if self.edited_loss:
                if self.warns:
                    warn_once("backports per-token loss", NOT_CORRECTED.format(self.edited_loss))
                return result
            self.state.done.add(DONE)
            if self.warns:
                warn_once("backports per-token loss", WARNING)
            (value, metrics), count, self.unreported = result, self.unreported, 0
            return value * self.scale, value.new_full((), count, dtype=sys.modules["torch"].int), metrics

        return loss_with_count


@contextlib.contextmanager
def note_pass(model_pass: Call[seams.Pass, Backports]) -> Iterator[None]:
    """Remember the pass as the trainer made it, since the batch pipeline may give the schedule other samples."""
    model_pass.state.current_pass = model_pass.facts if model_pass.facts.is_whole_step else None
    try:
        yield
    finally:
        model_pass.state.current_pass = None


def count_tokens(schedule: Call[seams.Schedule, Backports]) -> object:
    """Run a training schedule with a loss that returns the mini-batch's token count.

    The policy gradient is then what it is without the setting, and each micro-batch's router loss counts by its share
    of the tokens.
    """
    current = schedule.state.current_pass
    if current is None or not schedule.facts.training:
        return schedule.proceed()
    layout = sys.modules["megatron.core.parallel_state"]
    config = sys.modules["megatron.core.utils"].get_model_config(current.modules[0])
    if not _needs_count(config, layout.get_data_parallel_world_size(with_context_parallel=True)):
        return schedule.proceed()

    dp_size = layout.get_data_parallel_world_size()
    ranks_per_replica = sys.modules["torch.distributed"].get_world_size() // dp_size  # they hold the same samples
    is_first = layout.get_data_parallel_rank(with_context_parallel=True) == 0
    warns = is_first and layout.get_tensor_model_parallel_rank() == 0  # only the last stage calls the loss
    forward_step, micro_batches = schedule.argument("forward_step_func"), schedule.facts.micro_batches
    agreed = schedule.agree(patient=True, tokens=Sum(int(current.tokens)), edited=Max(current.edited_loss()))
    tokens = agreed["tokens"] // ranks_per_replica
    scale = tokens / (dp_size * micro_batches)
    count = TokenCount(schedule.state, scale, tokens if is_first else 0, warns, agreed["edited"])

    def counting_step(*args: Any, **kwargs: Any) -> tuple[Any, Loss | None]:
        output, loss = forward_step(*args, **kwargs)
        return output, loss and count.added_to(loss)

    schedule.replace("forward_step_func", counting_step)
    return schedule.proceed()


def _needs_count(config: TransformerConfig, summed_ranks: int) -> bool:
    """Return whether Megatron would divide by a count, and the gradient is wrong without one."""
    has_inner_loss = config.num_moe_experts or config.mtp_num_layers
    divides = config.calculate_per_token_loss and config.finalize_model_grads_func is not None
    return bool(divides and (summed_ranks > 1 or has_inner_loss))


WRAPS = seams.SCHEDULE.to(count_tokens)  # inside the batch pipeline, so each of its runs gets the count
AROUND = seams.PASS.to(note_pass)
