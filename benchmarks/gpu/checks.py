"""Each check returns its figures, with `passed` among them."""

import functools
import importlib.util
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any

import torch

from benchmarks.gpu import model as models
from benchmarks.gpu import passes
from rlpatch.batching.interfaces import Sample
from rlpatch.ops import backend, benchmark, logprob_entropy
from rlpatch.ops.sketch import Sketch
from rlpatch.patches import allocator
from rlpatch.patches.verify.judging import Difference, Products
from rlpatch.telemetry.clocks import EventClock
from rlpatch.trainers.megatron.model import MegatronModel
from rlpatch.trainers.megatron.shared_attention import REFUSED
from tests.harness.rollouts import make_groups

Figures = dict[str, Any]
GIB = 1 << 30
LONG_ROWS = 16_384  # more than 2^31 logits
ALL: dict[str, dict[str, Any]] = {"logits": {}, "skip": {}, "prefix": {}, "pack": {}}


@dataclass(frozen=True)
class Reading:
    seconds: float
    peak_gib: float
    sketch: list[float]


@dataclass
class Bench:
    size: models.Size
    dtype: torch.dtype

    @functools.cached_property
    def model(self) -> Any:
        return models.build(self.size, self.dtype)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """Eight for each prompt. Half the groups are dead."""
        made = make_groups(
            0, self.size.prompt_factor * self.size.response, self.size.response, 0.5, self.size.groups, 8
        )
        response_tokens = sum(map(len, made.responses))
        rows = zip(made.prompts, made.responses, made.advantages.tolist(), strict=True)
        return [
            Sample(
                {"tokens": torch.cat([prompt, own]), "advantages": torch.full(own.shape, weight / response_tokens)}, {}
            )
            for prompt, own, weight in rows
        ]

    def train(self) -> float:
        return seconds_of(lambda: passes.train(self.model, self.samples))

    def read(self, warm_ups: int = 3, repeats: int = 0) -> Reading:
        """The first pass also probes the model, and free memory is spent in steps."""
        for _ in range(warm_ups):
            self.train()
        torch.cuda.reset_peak_memory_stats()
        seconds, sketch = median(self.train() for _ in range(repeats or self.size.repeats)), Sketch(0)
        peak = torch.cuda.max_memory_allocated()
        for gradient in MegatronModel([self.model]).gradients(reduced=True):
            sketch.add(gradient)
        return Reading(seconds, peak / GIB, sketch.sums.tolist())

    @functools.cached_property
    def stock(self) -> Reading:
        return self.read(1)

    @functools.cached_property
    def noise(self) -> Difference:
        """As `verify` measures it."""
        stock = self.stock
        with MegatronModel([self.model]).perturbed(1):
            return _difference(stock.sketch, self.read(0, 1).sketch)

    def beside_stock(self, most_gib: float = 0, **options: Mapping[str, Any]) -> Figures:
        stock, noise = self.stock, self.noise
        with tempfile.TemporaryDirectory() as folder, passes.patched(folder, **options) as patches:
            ours, outcomes = self.read(), {live.patch.name: live.outcome() for live in patches}
        difference, acted = _difference(stock.sketch, ours.sketch), {outcome.state for outcome in outcomes.values()}
        return {
            "passed": difference.is_within([noise])
            and acted == {"applied"}
            and ours.peak_gib <= (most_gib or 1.01 * stock.peak_gib),
            "stock_s": stock.seconds,
            "patched_s": ours.seconds,
            "faster": stock.seconds / ours.seconds,
            "stock_gib": stock.peak_gib,
            "patched_gib": ours.peak_gib,
            "gap": difference.gap,
            "noise": noise.gap,
            "patches": {name: f"{outcome.state}: {outcome.reason}" for name, outcome in outcomes.items()},
        }


def _difference(stock: list[float], other: list[float]) -> Difference:
    found = Products.of(stock, other).difference()
    assert found, "stock's gradient is zero, or not finite"
    return found


def seconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def kernel(bench: Bench) -> Figures:
    device = torch.empty(0).cuda().device
    paths: dict[str, benchmark.Score] = {
        "rlpatch": logprob_entropy,
        "megatron": lambda logits, labels: (passes.log_probs(logits.float(), labels), None),
        "torch": benchmark.unfused,
    }
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        paths["liger"] = benchmark.liger
    rows, refusal = 16 * bench.size.response, backend.refusal(device) if device.type == "cuda" else None

    def measured(name: str, rows: int) -> Figures:
        """Each on its own, so that one that raises costs only its figures. Liger does without a C compiler."""
        try:
            return asdict(
                benchmark.measure({name: paths[name]}, rows, torch.bfloat16, device, bench.size.repeats)[name]
            )
        except Exception:
            return {"raised": traceback.format_exc(), "error": None}

    results = {name: measured(name, rows) for name in paths}
    results["rlpatch on long rows"] = measured("rlpatch", LONG_ROWS if device.type == "cuda" else 2 * rows)
    errors = [results[name]["error"] for name in ("rlpatch", "rlpatch on long rows")]
    is_right = not refusal and all(error is not None and error <= 1e-5 for error in errors)
    passed = is_right and results["rlpatch"]["extra"] < results["megatron"].get("extra", 0)
    return {"passed": passed, "rows": rows, "refusal": refusal, **results}


def in_fp32(bench: Bench) -> Figures:
    """Where rounding cannot hide a fault."""
    small = replace(bench.size, layers=2, vocabulary=min(bench.size.vocabulary, 8192), groups=4, repeats=1)
    figures = Bench(small, torch.float32).beside_stock(**ALL)
    return figures | {"passed": figures["passed"] and figures["gap"] < 1e-5}


def _within(bench: Bench, share: float) -> tuple[float, float]:
    """Return the peak in GiB, and the `autotune.target`, that leave room for this share of what stock's pass adds."""
    stock = bench.stock
    free, total = (size / GIB for size in torch.cuda.mem_get_info())
    outside, held = total - free - torch.cuda.memory_reserved() / GIB, torch.cuda.memory_allocated() / GIB
    allowed = min(held + share * (stock.peak_gib - held), 0.9 * total - outside)
    return allowed, (outside + allowed) / total


def autotune(bench: Bench) -> Figures:
    """The target leaves room for 60% of what stock's pass adds."""
    allowed, target = _within(bench, 0.6)
    return bench.beside_stock(allowed, autotune={"target": target}) | {"allowed_gib": allowed}


def recompute(bench: Bench) -> Figures:
    """Stock recomputes every layer, and the target leaves room for twice what its pass adds."""
    bench = Bench(replace(bench.size, recomputes=True), bench.dtype)
    allowed, target = _within(bench, 2)
    figures = bench.beside_stock(allowed, recompute={}, autotune={"target": target, "grow": False})
    has_kept = "of the recomputation" in figures["patches"]["recompute"]
    return figures | {"passed": figures["passed"] and has_kept, "allowed_gib": allowed}


def shared_attention(bench: Bench) -> Figures:
    """`prefix` on prompts sixteen times the responses, with each query computed once, and with whole samples."""
    if not models.uses_transformer_engine(bench.dtype):
        return {"passed": None, "reason": "it needs Transformer Engine"}
    bench = Bench(
        replace(bench.size, response=bench.size.response // 2, prompt_factor=16, groups=2, recomputes=True), bench.dtype
    )
    shared, is_shared = bench.beside_stock(prefix={}), MegatronModel([bench.model]).shares_attention
    for module in bench.model.modules():
        vars(module)[REFUSED] = True
    whole = bench.beside_stock(prefix={})
    return shared | {
        "passed": shared["passed"] and whole["passed"] and is_shared,
        "whole_samples_s": whole["patched_s"],
    }


def verify(bench: Bench) -> Figures:
    """A job's first pass, in which `verify` runs its trials."""
    stock = bench.stock
    with tempfile.TemporaryDirectory() as folder, passes.patched(folder, verify={}, **ALL) as patches:
        torch.cuda.reset_peak_memory_stats()
        seconds, peak_gib = bench.train(), torch.cuda.max_memory_allocated() / GIB
        (verdict,) = (live.state.last for live in patches if live.patch.name == "verify")
    return {
        "passed": verdict.verdict == "equal" and peak_gib <= 1.01 * stock.peak_gib,
        "first_pass_s": seconds,
        "usual_stock_s": stock.seconds,
        "stock_gib": stock.peak_gib,
        "peak_gib": peak_gib,
        **asdict(verdict),
    }


def cleanup(bench: Bench) -> Figures:
    usual, freed = bench.train(), {}
    seconds = seconds_of(lambda: freed.update(allocator.release()))
    figures = {"freed_gib": freed["device_freed"] / GIB, "cleanup_s": seconds}
    return {"passed": freed["device_freed"] > 0, **figures, "usual_pass_s": usual, "next_pass_s": bench.train()}


def event_clock(bench: Bench) -> Figures:
    """It switches at both ends of every layer, far more often than in a job. The host's clock is the reference."""
    layers = [module for module in bench.model.modules() if type(module).__name__ == "TransformerLayer"]
    usual, began = bench.read(1).seconds, time.perf_counter()
    clock = EventClock("rest", torch.cuda, [])
    hooks = [layer.register_forward_pre_hook(lambda *_: clock.switch("layers")) for layer in layers]
    hooks += [layer.register_forward_hook(lambda *_: clock.switch("rest")) for layer in layers]
    clocked = median(bench.train() for _ in range(bench.size.repeats))
    clock.switch("after")
    torch.cuda.synchronize()
    by_host, seconds = time.perf_counter() - began, clock.finish()
    for hook in hooks:
        hook.remove()
    by_events = seconds["layers"] + seconds["rest"]
    passed = abs(by_events - by_host) < 0.02 * by_host if torch.cuda.is_available() else None  # a CPU has no events
    return {"passed": passed, "by_events_s": by_events, "by_host_s": by_host, "stock_s": usual, "clocked_s": clocked}


CHECKS: dict[str, Callable[[Bench], Figures]] = {
    "kernel": kernel,
    "fp32": in_fp32,
    "logits": lambda bench: bench.beside_stock(logits={}),
    "skip": lambda bench: bench.beside_stock(skip={}),
    "prefix": lambda bench: bench.beside_stock(prefix={}),
    "together": lambda bench: bench.beside_stock(**ALL),
    "verify": verify,
    "autotune": autotune,
    "recompute": recompute,
    "shared attention": shared_attention,
    "allocator": cleanup,
    "event clock": event_clock,
}
