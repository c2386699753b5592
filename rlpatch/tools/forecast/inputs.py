"""What a forecast needs to know: the means of a log's steps, and how the launch trains on a batch."""

from collections.abc import Callable
from dataclasses import dataclass

from rlpatch.planning.cost import USUAL_CROSSOVER

BY_GROUP = ("grpo", "rloo", "grpo_vectorized", "gpg")  # estimators that subtract the mean of a group


@dataclass(frozen=True)
class Logged:
    """A usual step of the run. Times are in seconds, and lengths in tokens."""

    step_s: float  # without validation and checkpoints
    generation_s: float
    old_log_probs_s: float
    reference_s: float
    update_s: float
    prompt: float
    response: float
    longest_response: float
    at_length_limit: float  # the fraction of the responses
    length_spread: float  # a response's standard deviation over the mean
    zero_advantage: tuple[float, float, float]  # the least, the likely and the most fraction of the samples
    is_patched: bool = False
    waits_for_samples: bool = False  # an asynchronous trainer, which would only wait longer if it were faster
    assumptions: tuple[str, ...] = ()

    @property
    def passes_s(self) -> float:
        """Return the time of the log-prob passes and the update."""
        return self.old_log_probs_s + self.reference_s + self.update_s


@dataclass(frozen=True)
class Training:
    """How a launch cuts up its batch, and which shortcuts rlpatch will take in it."""

    samples_per_prompt: int
    samples_per_rank: float  # in one optimizer step
    mini_batches: int
    dp: int = 1
    stages: int = 1
    micro_batch_samples: int = 1
    token_budget: int | None = None  # in place of `micro_batch_samples`
    is_balanced: bool = False  # the trainer evens out its ranks
    scatters_groups: bool = False  # a prompt's samples land in any mini-batch
    recomputes: bool = False
    crossover: float = USUAL_CROSSOVER
    drops_zero_advantage: bool = False
    reuses_forward: bool = False
    shares_prefixes: bool = False
    repacks: bool = False
    rebalances: bool = False
    grows: bool = False
    keeps_layers: bool = False
    # By a micro-batch's tokens, and a factor on the memory: the share of layers to keep, or None if it does not fit.
    kept_at: Callable[[float, float], float | None] | None = None
