"""Tell whether the functions that will run are those of a release that rlpatch was tested with.

`scripts/fingerprints.py` writes the table. See `rlpatch.core.fingerprints` for what counts as a change.
"""

import functools
import inspect
import itertools
import json
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from rlpatch.core import fingerprints, origins
from rlpatch.core.fingerprints import Subject

TABLE = Path(__file__).with_name("fingerprints.json")
# A program that drives the trainer's workers itself, without Ray and the trainer's loop, adds its packages to these.
RPC_MODULES = {"ray"}  # they deliver the driver's calls to a worker
TRUSTED_LOOPS: set[str] = set()  # their training loops never read old log-probs before the update
# Old log-probs and their entropy, and the metrics that are computed from those.
OLD_LOG_PROBS = Subject(
    holders=frozenset(
        {
            *("batch", "batch_td", "data", "training_input", "mini_batch", "mini_batch_td", "dataloader"),
            *("micro_batch", "micro_batches", "micro_buffer", "experience", "experiences"),
            *("old_log_prob", "action_log_probs", "log_probs", "logprobs_diff", "entropy", "entropys", "entropy_agg"),
            *("metrics", "old_log_prob_metrics", "is_metrics", "output", "outputs", "losses_reduced"),
        }
    ),
    secret_keys=re.compile(
        r"log_?probs?\b|^entropys?$|actor/entropy$|rollout_corr/|probs_diff|abs_diff|pearson|model_output"
    ),
    fixed_keys=re.compile(r"ids$|mask$|^(responses|prompts|sequences|temperature)$"),
    side_effects=re.compile(r"_wg$|^dispatch$"),
    window=(
        frozenset({"_compute_old_log_prob", "compute_log_prob", "fwd_logprobs_values_reward"}),
        frozenset({"_update_actor", "update_actor", "train_critic_and_policy"}),
    ),
)
# The logits, inside SkyRL's loss.
LOGITS = Subject(frozenset({"logits", "action_logits", "action_hidden", "lm_head_weight"}), whole_function=False)
# The loss, on its way from verl's aggregation to Megatron.
LOSS = Subject(frozenset({"loss", "scaled_loss", "policy_loss", "pg_loss", "vf_loss"}), whole_function=False)


@functools.cache
def _known_fingerprints() -> frozenset[str]:
    return frozenset(fingerprint for listed in json.loads(TABLE.read_bytes()).values() for fingerprint in listed)


def is_known(code: CodeType, subject: Subject = OLD_LOG_PROBS) -> bool:
    """Return whether the function uses the subject's variables exactly as a function in a known release does."""
    return fingerprints.fingerprint(code, subject) in _known_fingerprints()


def _only_passes_on(code: CodeType, package: str) -> bool:
    """Return whether this is a decorator of the trainer's own, such as the one that registers a worker's method."""
    return package in origins.TRAINERS and bool(code.co_flags & inspect.CO_VARARGS)


def unknown_among(targets: Iterable[Any]) -> str | None:
    """Return the first function behind these callables that is not known."""
    unknown = (function for function in _functions_behind(targets) if not is_known(function.__code__))
    return next(map(origins.name_of, unknown), None)


def edited_loss_among(targets: Iterable[Any]) -> str | None:
    """Return the first function behind these callables that treats the loss otherwise than a known release does."""
    for function in _functions_behind(targets):
        if not all(is_known(code, LOSS) for code in fingerprints.functions_in(function.__code__)):
            return origins.name_of(function)
    return None


def _functions_behind(targets: Iterable[Any]) -> Iterator[FunctionType]:
    """Yield the trainer's and the job's own functions that these callables go through."""
    for function in itertools.chain.from_iterable(map(origins.functions_behind, targets)):
        if not (origins.is_library(function) or _only_passes_on(function.__code__, origins.package_of(function))):
            yield function


def callers() -> Iterator[FrameType]:
    """Yield the trainer's and the job's own frames on the stack, from the innermost outwards."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = origins.package_of(frame)
        if package in RPC_MODULES or origins.module_of(frame) in RPC_MODULES:
            return  # what is further out started the process, or is the driver
        if not (origins.is_library(frame) or _only_passes_on(frame.f_code, package)):
            yield frame


def unknown_callers() -> list[str]:
    """Return the functions of this worker that hold the batch, and are not known."""
    return [origins.name_of(frame) for frame in callers() if not is_known(frame.f_code)]


def _is_trusted_loop(frame: FrameType) -> bool:
    return any(origins.module_of(frame).startswith(f"{package}.") for package in TRUSTED_LOOPS)


def caller_of_trainer() -> Iterator[FrameType]:
    """Yield the frames that led to the current wrapper, without rlpatch's own wrappers and torch's decorators."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _is_trusted_loop(frame) or not origins.is_library(frame):
            yield frame


def is_known_loop(frame: FrameType) -> bool:
    """Return whether the frame is a known training loop, at the call that computes the old log-probs."""
    if _is_trusted_loop(frame):
        return True
    lines = fingerprints.window(frame.f_code, OLD_LOG_PROBS)
    return lines is not None and frame.f_lineno == lines.start and is_known(frame.f_code)
