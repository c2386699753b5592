"""Sites at which a trainer turns logits into log-probs or entropy."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rlpatch.core import Site, UpstreamCall
from rlpatch.seams import Scorer

Handler = Callable[[UpstreamCall, Scorer], object]


def handled_by(handler: Handler) -> Callable[[UpstreamCall], Callable[[Scorer], object]]:
    return lambda call: functools.partial(handler, call)


def reader(target: str, releases: str, takes: str, answer: Callable[..., Any]) -> Site[Callable[[Scorer], object]]:
    """`answer(scorer, *arguments)` gets those in `takes`, the logits first. None leaves it to upstream."""

    def read(call: UpstreamCall, scorer: Scorer) -> object:
        names = takes.split()
        result = answer(scorer, *map(call.argument, names))
        if result is not None:
            return result
        call.replace(names[0], scorer.real(call.argument(names[0])))
        return call.proceed()

    return Site(target, releases, takes, handled_by(read))


def _vocabulary_group() -> Any:
    return sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group()


def parallel_log_probs(scorer: Scorer, logits: Any, labels: Any) -> Any:
    return scorer.log_probs(logits, labels, _vocabulary_group())


def parallel_entropy(scorer: Scorer, logits: Any) -> Any:
    return scorer.entropy(logits, _vocabulary_group())
