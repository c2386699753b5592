"""The cost model: the work of a sequence and of a pass, in tokens, and what each patch saves of it.

The planner, a job's savings and the forecasts of `check` and `diagnose` all go by this.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

USUAL_CROSSOVER = 12 * 4096.0  # a dense model of about 7B parameters
TRAINING_PASSES = 3  # a backward pass costs about two forward passes
PER_IMAGE_PATCH_SENT = 0.25  # tokens: 5 KB from each of a node's eight ranks at 25 Gbit/s, beside a 7B model
PER_MICRO_BATCH = 256.0  # tokens: every layer is launched, and every weight's gradient is added up, once more
MICRO_BATCH_S = 0.05  # assumed: the most time that this takes, which is fewer tokens on a slow device
LARGE_ENOUGH = 50 * PER_MICRO_BATCH  # tokens; a larger micro-batch would save under 2%
RECOMPUTED_WORK = 1 / (TRAINING_PASSES + 1)  # of a training pass that recomputes every layer
SAVED_WORK = 0.95  # of a shared token's, with its attention if that is shared too


def work(lengths: Iterable[int], crossover: float) -> list[float]:
    """Return the work of each sequence. `crossover` is the length at which attention costs as much as all else."""
    return [length * (1 + length / crossover) for length in lengths]


@dataclass(frozen=True)
class PassWork:
    """One rank's pass as rlpatch runs it, beside stock's. Work is counted as if each sample were computed whole."""

    main: float
    forward_only: float  # in training: the samples that have no backward pass
    stock: float  # of this rank's share of all the samples
    shared: float  # the fraction of the work that is not computed again
    micro_batches: tuple[float, float]  # of the main samples, and of the forward-only ones
    stock_micro_batches: float
    token_s: float  # the measured time of one token's work
    recomputes: bool = False
    avoided: float = 0.0  # the fraction of that recomputation
    balancing: float = 1.0  # stock's slowest rank over the mean, over the same for rlpatch

    def speedups(self) -> dict[str, float]:
        """Return how many times as long the pass would take as each patch in turn is taken away."""
        passes = TRAINING_PASSES + self.recomputes
        unshared = self.main + self.forward_only / passes
        computed = unshared * (1 - SAVED_WORK * self.shared)
        if not computed:
            return {}
        kept = min(unshared / self.stock, 1)
        # A micro-batch has a cost of its own, which shrinks only with their number.
        each = min(PER_MICRO_BATCH, MICRO_BATCH_S / self.token_s) if self.token_s > 0 else PER_MICRO_BATCH
        count = self.micro_batches[0] + self.micro_batches[1] / passes
        count_unshared = min(max(count, kept * self.stock_micro_batches), count * unshared / computed)
        without_prefix = unshared + each * count_unshared
        count_unskipped = min(max(count_unshared / kept, sum(self.micro_batches)), self.stock_micro_batches)
        without_skip = max(unshared / kept + each * count_unskipped, without_prefix)
        without_pack = unshared / kept + each * self.stock_micro_batches
        return {
            "recompute": 1 / (1 - RECOMPUTED_WORK * self.avoided * self.main / unshared),
            "prefix": without_prefix / (computed + each * count),
            "balance": self.balancing,
            "skip": without_skip / without_prefix,
            "pack": max(without_pack / without_skip, 1.0),
        }


def savings(seconds: float, speedups: Mapping[str, float]) -> dict[str, float]:
    """Return the seconds that each patch saves of a pass that takes this long with all of them. None counts twice."""
    saved = {}
    for name, factor in speedups.items():
        saved[name], seconds = seconds * (factor - 1), seconds * factor
    return saved


def patch_cost_of(config: Mapping[str, Any]) -> float:
    """Return the work of one image patch in the vision tower, or 0 if the Hugging Face config has no tower."""
    text, tower = config.get("text_config") or config, config.get("vision_config") or {}
    try:
        layers = tower.get("depth") or tower["num_hidden_layers"]
        return float(layers * tower["hidden_size"] ** 2 / (text["num_hidden_layers"] * text["hidden_size"] ** 2))
    except (KeyError, TypeError, ZeroDivisionError):
        return 0.0


def crossover_of(config: Mapping[str, Any]) -> float | None:
    """Return the length at which attention costs as much as all else, or None if the config does not tell.

    `config` is a Hugging Face config. A token costs 2 operations per active weight, and causal attention costs 2 x
    length x attention width per layer.
    """
    text = config.get("text_config") or config
    try:
        hidden, heads, layers = text["hidden_size"], text["num_attention_heads"], text["num_hidden_layers"]
        head = text.get("head_dim") or hidden // heads
        attention = 2 * hidden * head * (heads + (text.get("num_key_value_heads") or heads))
        width = text["intermediate_size"]
        if top_k := text.get("num_experts_per_tok"):
            experts = top_k + (text.get("n_shared_experts") or 0)
            width = experts * text.get("moe_intermediate_size", width) + text.get("shared_expert_intermediate_size", 0)
        weights = layers * (attention + 3 * hidden * width) + hidden * text["vocab_size"]
        return float(weights / (layers * heads * head))
    except (KeyError, TypeError, ZeroDivisionError):
        return None
