"""What a launch's settings come to, and which setting changes which figure."""

from collections.abc import Callable
from dataclasses import dataclass

from rlpatch.check.job import Job, UnknownError, known
from rlpatch.check.logits import WITH_PATCH, logits_of
from rlpatch.check.sizes import Sizes, sizes_of


@dataclass(frozen=True)
class Figure:
    value: float
    label: str
    how: str


def explain(job: Job) -> dict[str, Figure]:
    """Leaves out what cannot be known."""
    sizes = sizes_of(job)
    figures = {name: known(lambda: work(sizes)) for name, work in _FIGURES.items()}  # noqa: B023 - called at once
    return {name: figure for name, figure in figures.items() if figure}


def _product(keys: tuple[str, ...]) -> str:
    return " x ".join(key.removeprefix("actor_rollout_ref.") for key in keys)


def _ratio(a: int, b: int) -> float:
    return a // b if a % b == 0 else round(a / b, 2)


def _dp(sizes: Sizes) -> Figure:
    splits = tuple(key.rpartition(".")[2] for key in sizes.split_keys)
    return Figure(sizes.dp, "data-parallel ranks", f"{sizes.gpus} GPUs / ({_product(splits)})")


def _batch(sizes: Sizes) -> Figure:
    return Figure(sizes.batch, "samples per training step", _product(sizes.batch_keys))


def _step(sizes: Sizes) -> Figure:
    return Figure(sizes.step, "samples per optimizer step", f"{_product(sizes.step_keys)}; changes what is learned")


def _steps(sizes: Sizes) -> Figure:
    return Figure(_ratio(sizes.batch, sizes.step), "optimizer steps per pass over them", "the ratio of those two")


def _rank(sizes: Sizes) -> Figure:
    return Figure(_ratio(sizes.step, sizes.dp), "samples per rank in an optimizer step", "more GPUs lower it")


def _micro(sizes: Sizes) -> Figure:
    if not sizes.by_tokens:
        return Figure(sizes.micro, "samples per micro-batch", f"{_product((sizes.micro_key,))}; sets memory and speed")
    fit = sizes.tokens * sizes.sequence_split // sizes.longest
    how = f"at the longest, {sizes.longest:,} tokens; {_product((sizes.micro_key,))} has no say"
    return Figure(fit, "samples per micro-batch", how)


def _accumulation(sizes: Sizes) -> Figure:
    if sizes.by_tokens:
        raise UnknownError
    count = _ratio(sizes.step, sizes.dp * sizes.micro)
    return Figure(count, "micro-batches per optimizer step", "gradients add up over them")


def _tokens(sizes: Sizes) -> Figure:
    budget = f"{_product((sizes.budget_key,))}; sets memory and speed"
    return Figure(sizes.tokens, "tokens per GPU in a micro-batch", budget if sizes.by_tokens else "at the longest")


def _logits(sizes: Sizes) -> Figure:
    logits = logits_of(sizes.job)
    return Figure(round(logits.size, 1), "GB of logits per GPU", str(logits).partition("(")[2][:-1])


def _peak(sizes: Sizes) -> Figure:
    logits = logits_of(sizes.job)
    if logits.copies is None:
        raise UnknownError
    how = f"about {logits.copies:g} copies, for log-probs, entropy and gradients"
    return Figure(round(logits.size * logits.copies, 1), "GB at their peak, stock", how)


def _patched_peak(sizes: Sizes) -> Figure:
    logits = logits_of(sizes.job)
    if not logits.patchable:
        raise UnknownError
    return Figure(round(logits.size * WITH_PATCH, 1), "GB at their peak, with rlpatch", f"at most {WITH_PATCH} copies")


_FIGURES: dict[str, Callable[[Sizes], Figure]] = {
    "data_parallel_ranks": _dp,
    "samples_per_step": _batch,
    "samples_per_optimizer_step": _step,
    "optimizer_steps_per_step": _steps,
    "samples_per_rank": _rank,
    "samples_per_micro_batch": _micro,
    "micro_batches_per_optimizer_step": _accumulation,
    "tokens_per_micro_batch": _tokens,
    "logits_gb": _logits,
    "logits_peak_gb": _peak,
    "logits_peak_patched_gb": _patched_peak,
}
