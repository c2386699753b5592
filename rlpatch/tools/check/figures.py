"""What a launch's settings come to, and which setting changes which figure."""

from collections.abc import Callable
from dataclasses import dataclass

from rlpatch.config.lookup import UnknownError, known
from rlpatch.job import Job
from rlpatch.tools.check.logits import WITH_PATCH, logits_of


@dataclass(frozen=True)
class Figure:
    value: float
    label: str
    how: str


def explain(job: Job) -> dict[str, Figure]:
    """Leaves out what cannot be known."""
    figures = {name: known(lambda: work(job)) for name, work in _FIGURES.items()}  # noqa: B023 - called at once
    return {name: figure for name, figure in figures.items() if figure}


def _product(job: Job, keys: tuple[str, ...]) -> str:
    return " x ".join(key.removeprefix(job.key_prefix) for key in keys)


def _ratio(a: int, b: int) -> float:
    return a // b if a % b == 0 else round(a / b, 2)


def _dp(job: Job) -> Figure:
    splits = tuple(key.rpartition(".")[2] for key in job.split_keys)
    return Figure(job.dp, "data-parallel ranks", f"{job.gpus} GPUs / ({_product(job, splits)})")


def _batch(job: Job) -> Figure:
    return Figure(job.batch, "samples per training step", _product(job, job.batch_keys))


def _step(job: Job) -> Figure:
    return Figure(job.step, "samples per optimizer step", f"{_product(job, job.step_keys)}; changes what is learned")


def _steps(job: Job) -> Figure:
    return Figure(_ratio(job.batch, job.step), "optimizer steps per pass over them", "the ratio of those two")


def _rank(job: Job) -> Figure:
    return Figure(_ratio(job.step, job.dp), "samples per rank in an optimizer step", "more GPUs lower it")


def _micro(job: Job) -> Figure:
    if not job.by_tokens:
        return Figure(job.micro, "samples per micro-batch", f"{_product(job, (job.micro_key,))}; sets memory and speed")
    fit = job.tokens * job.sequence_split // job.longest
    how = f"at the longest, {job.longest:,} tokens; {_product(job, (job.micro_key,))} has no say"
    return Figure(fit, "samples per micro-batch", how)


def _accumulation(job: Job) -> Figure:
    if job.by_tokens:
        raise UnknownError
    count = _ratio(job.step, job.dp * job.micro)
    return Figure(count, "micro-batches per optimizer step", "gradients add up over them")


def _tokens(job: Job) -> Figure:
    budget = f"{_product(job, (job.budget_key,))}; sets memory and speed"
    return Figure(job.tokens, "tokens per GPU in a micro-batch", budget if job.by_tokens else "at the longest")


def _logits(job: Job) -> Figure:
    logits = logits_of(job)
    return Figure(round(logits.size, 1), "GB of logits per GPU", logits.sum)


def _peak(job: Job) -> Figure:
    logits = logits_of(job)
    if logits.copies is None:
        raise UnknownError
    how = f"about {logits.copies:g} copies, for log-probs, entropy and gradients"
    return Figure(round(logits.size * logits.copies, 1), "GB at their peak, stock", how)


def _patched_peak(job: Job) -> Figure:
    logits = logits_of(job)
    if not logits.patchable:
        raise UnknownError
    return Figure(round(logits.size * WITH_PATCH, 1), "GB at their peak, with rlpatch", f"at most {WITH_PATCH} copies")


_FIGURES: dict[str, Callable[[Job], Figure]] = {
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
