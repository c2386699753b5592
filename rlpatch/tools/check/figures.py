"""Derive batch sizes and logits memory from a launch's settings, and name the settings behind each figure."""

from collections.abc import Callable
from dataclasses import dataclass

from rlpatch.config.lookup import UnknownError, known
from rlpatch.job import Job
from rlpatch.tools.check.logits import WITH_PATCH, logits_of


@dataclass(frozen=True)
class Figure:
    """A derived number, its unit (`label`), and how it follows from the settings (`how`)."""

    value: float
    label: str
    how: str


def explain(job: Job) -> dict[str, Figure]:
    """Return the job's figures by their JSON keys, without those that need an unknown setting."""
    figures = {name: known(lambda: derive(job)) for name, derive in _FIGURES.items()}  # noqa: B023 - called at once
    return {name: figure for name, figure in figures.items() if figure}


def _product_text(job: Job, keys: tuple[str, ...]) -> str:
    return " x ".join(key.removeprefix(job.key_prefix) for key in keys)


def _ratio(count: int, divisor: int) -> float:
    return count // divisor if count % divisor == 0 else round(count / divisor, 2)


def _dp_ranks(job: Job) -> Figure:
    splits = tuple(key.rpartition(".")[2] for key in job.split_keys)
    return Figure(job.dp, "data-parallel ranks", f"{job.gpus} GPUs / ({_product_text(job, splits)})")


def _samples_per_step(job: Job) -> Figure:
    return Figure(job.batch, "samples per training step", _product_text(job, job.batch_keys))


def _samples_per_optimizer_step(job: Job) -> Figure:
    return Figure(
        job.step, "samples per optimizer step", f"{_product_text(job, job.step_keys)}; changes what is learned"
    )


def _optimizer_steps(job: Job) -> Figure:
    return Figure(
        _ratio(job.batch, job.step),
        "mini-batches per training step",
        "the ratio of the two above; each makes one optimizer step",
    )


def _samples_per_rank(job: Job) -> Figure:
    return Figure(_ratio(job.step, job.dp), "samples per rank in an optimizer step", "more GPUs lower it")


def _samples_per_micro_batch(job: Job) -> Figure:
    if not job.by_tokens:
        return Figure(
            job.micro, "samples per micro-batch", f"{_product_text(job, (job.micro_key,))}; sets memory and speed"
        )
    fit = job.tokens * job.sequence_split // job.longest
    how = f"if each has the maximum of {job.longest:,} tokens; {_product_text(job, (job.micro_key,))} is not used"
    return Figure(fit, "samples per micro-batch", how)


def _micro_batches(job: Job) -> Figure:
    if job.by_tokens:
        raise UnknownError
    count = _ratio(job.step, job.dp * job.micro)
    return Figure(count, "micro-batches per optimizer step", "gradients accumulate over them")


def _tokens_per_micro_batch(job: Job) -> Figure:
    how = "if every sample has the maximum length"
    if job.by_tokens:
        how = f"{_product_text(job, (job.budget_key,))}; sets memory and speed"
    return Figure(job.tokens, "tokens per GPU in a micro-batch", how)


def _logits(job: Job) -> Figure:
    logits = logits_of(job)
    return Figure(round(logits.size, 1), "GB of logits per GPU", logits.formula)


def _logits_peak(job: Job) -> Figure:
    logits = logits_of(job)
    if logits.copies is None:
        raise UnknownError
    how = f"about {logits.copies:g} copies, for log-probs, entropy and gradients"
    return Figure(round(logits.size * logits.copies, 1), "GB of logits at peak, stock", how)


def _patched_logits_peak(job: Job) -> Figure:
    logits = logits_of(job)
    if not logits.patchable:
        raise UnknownError
    return Figure(
        round(logits.size * WITH_PATCH, 1), "GB of logits at peak, with rlpatch", f"at most {WITH_PATCH} copies"
    )


_FIGURES: dict[str, Callable[[Job], Figure]] = {
    "data_parallel_ranks": _dp_ranks,
    "samples_per_step": _samples_per_step,
    "samples_per_optimizer_step": _samples_per_optimizer_step,
    "optimizer_steps_per_step": _optimizer_steps,
    "samples_per_rank": _samples_per_rank,
    "samples_per_micro_batch": _samples_per_micro_batch,
    "micro_batches_per_optimizer_step": _micro_batches,
    "tokens_per_micro_batch": _tokens_per_micro_batch,
    "logits_gb": _logits,
    "logits_peak_gb": _logits_peak,
    "logits_peak_patched_gb": _patched_logits_peak,
}
