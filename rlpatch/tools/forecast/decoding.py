"""Model how long a replica takes to generate its share of a batch.

A decode step pays a fixed time for each layer, reads the weights and the KV cache once, and does its tokens'
arithmetic. Samples start in order while the cache and the limit have room, and the youngest are preempted when it runs
out. The constants marked as fitted come from the public logs that `benchmarks/whole_step.py` names.
"""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from rlpatch.tools.forecast.inputs import Logged

LAYER_S, SPLIT_LAYER_S = 55e-6, 88e-6  # assumed on one GPU, and fitted under tensor parallelism
EAGER_LAYER_S = 0.67e-3  # fitted: the host launches a layer's kernels one by one
LINK_BYTES_S, SAMPLING_S = 300e9, 1e-6  # assumed
# For each engine: its activations and graphs in bytes, the host's time in a step, and tokens kept free for a sample.
ENGINE_COSTS = {"vllm": (3e9, 0.0, 0), "sglang": (0.6e9, 2.3e-3, 400)}  # vLLM's are assumed, and SGLang's fitted
STRIDES = 128  # scheduling decisions in the longest response
MOST_WAVES = 8  # of samples, one after another; a longer queue is scaled
QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 1024) for index in range(1024)])


@dataclass(frozen=True)
class Gpu:
    """A GPU's memory, and the bandwidth and arithmetic that decoding gets out of it."""

    memory: float
    bytes_s: float = 2.63e12  # fitted on H100s
    flops_s: float = 700e12

    @classmethod
    def of_size(cls, gib: float) -> "Gpu":
        """Return an H100 of this size, or below 48 GiB an A100."""
        return cls(gib * (1 << 30)) if gib > 48 else cls(gib * (1 << 30), 1.22e12, 220e12)


@dataclass(frozen=True)
class Replica:
    """One copy of the model in the rollout engine, its settings, and its samples in one training step."""

    engine: str
    gpu: Gpu
    gpus: int
    samples: float
    memory_share: float
    sample_limit: int
    eager_layer_s: float  # 0 with CUDA graphs
    layers: int
    hidden: int
    kv_heads: int
    head_width: int
    dense: float  # parameters that every token uses
    experts: float = 0.0
    routed: float = 0.0  # the share of those that one token uses

    @property
    def token_bytes(self) -> float:
        """Return the cache that one token takes on each GPU. A head is copied where there are more GPUs than heads."""
        return 4 * self.layers * max(self.kv_heads / self.gpus, 1) * self.head_width

    @property
    def cache_tokens(self) -> float:
        """Return how many tokens the cache holds."""
        weights = 2 * (self.dense + self.experts) / self.gpus
        return (self.memory_share * self.gpu.memory - weights - ENGINE_COSTS[self.engine][0]) / self.token_bytes

    @property
    def token_s(self) -> float:
        """Return the time of one token's arithmetic and all-reduces."""
        arithmetic = 2 * (self.dense + self.experts * self.routed) / self.gpus / self.gpu.flops_s
        return arithmetic + 8 * self.layers * self.hidden * (1 - 1 / self.gpus) / LINK_BYTES_S

    def step_s(self, samples: int, cached: float) -> float:
        """Return the time of a decode step with this many samples, and this many tokens in the cache."""
        weights = 2 * (self.dense + self.experts * (1 - (1 - self.routed) ** samples)) / self.gpus
        device_s = self.layers * (SPLIT_LAYER_S if self.gpus > 1 else LAYER_S) + samples * (self.token_s + SAMPLING_S)
        device_s += (weights + cached * self.token_bytes) / self.gpu.bytes_s
        return max(device_s, self.layers * self.eager_layer_s) + ENGINE_COSTS[self.engine][1]


def generation_seconds(replica: Replica, logged: Logged) -> float:
    """Return the modelled time until the replica's last sample ends."""
    longest, reserved = logged.longest_response, ENGINE_COSTS[replica.engine][2]
    cache = max(replica.cache_tokens, logged.prompt + longest)
    at_once = min(replica.sample_limit, max(cache / (logged.prompt + logged.response + reserved), 1))
    count = math.ceil(min(replica.samples, MOST_WAVES * at_once))
    remaining = _lengths(logged, count)
    context, was_running = np.full(count, logged.prompt), np.zeros(count, bool)
    seconds, stride = 0.0, max(longest / STRIDES, 1)
    while len(remaining):
        fitting = int(np.searchsorted(np.cumsum(context + stride + reserved), cache))
        running = max(min(fitting, replica.sample_limit), 1)
        steps = min(stride, remaining[:running].max())
        seconds += context[:running][~was_running[:running]].sum() * replica.token_s  # prefill, again if preempted
        seconds += steps * replica.step_s(running, context[:running].sum())
        context[:running] += steps
        remaining[:running] -= steps
        is_left = remaining > 0
        was_running = (np.arange(len(remaining)) < running)[is_left]
        context, remaining = context[is_left], remaining[is_left]
    return seconds * max(replica.samples / count, 1)


def _lengths(logged: Logged, count: int) -> NDArray[np.float64]:
    """Return this many response lengths, in a fixed random order."""
    fitted = _fitted_lengths(logged)
    return np.random.default_rng(0).permutation(fitted[np.linspace(len(fitted) - 1, 0, count).round().astype(int)])


@functools.lru_cache(maxsize=1)  # every setting that is tried has the same log
def _fitted_lengths(logged: Logged) -> NDArray[np.float64]:
    """Return log-normal response lengths in rising order, with the logged mean and share at the longest."""
    longest, candidates = logged.longest_response, list[NDArray[np.float64]]()
    for sigma in np.arange(0.1, 1.55, 0.05):
        shape, scale = np.exp(sigma * QUANTILES), logged.response
        for _ in range(40):
            scale *= logged.response / np.minimum(scale * shape, longest).mean()
        candidates.append(np.minimum(scale * shape, longest))
    at_longest = max(logged.at_length_limit, 1 / len(QUANTILES))
    return min(candidates, key=lambda lengths: (abs((lengths >= longest).mean() - at_longest), -lengths[-1]))
