"""megatron-core's schedule and optimizer, which both trainers call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.seams import Position, Rank, Schedule
from rlpatch.trainers.megatron.ddp import MegatronReplicas
from rlpatch.trainers.megatron.logits import LOGITS_SITES
from rlpatch.trainers.megatron.schedule import MICRO_BATCH_SITES, schedule_sites
from rlpatch.trainers.torch import C10D, is_compiling

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from torch.nn import Module

OPTIMIZER = "megatron.core.optimizer.optimizer"


def position() -> Position:
    """Return this rank's position in Megatron's parallel layout."""
    state: Any = sys.modules["megatron.core.parallel_state"]
    return Position(
        rank=sys.modules[C10D].get_rank(),
        dp=state.get_data_parallel_rank(),
        tp=state.get_tensor_model_parallel_rank(),
        pp=state.get_pipeline_model_parallel_rank(),
        cp=state.get_context_parallel_rank(),
    )


def chunks_of(model: Module | Sequence[Module]) -> list[Module]:
    """Return a model as a list of chunks, of which a virtual pipeline has several."""
    return list(model) if isinstance(model, list | tuple) else [model]


def rank_of(role: str, where: Callable[[], Position], notes: Mapping[str, Any], policy: Callable[[], Any]) -> Rank:
    """Describe a worker. `policy` returns its model once that has loaded, or None in a worker without one."""
    return Rank(role, where, notes=notes, replicas=lambda: MegatronReplicas.of(chunks_of(policy())))


def _schedule(call: UpstreamCall) -> Schedule:
    find = functools.partial(MegatronReplicas.of, chunks_of(call.argument("model")))
    return Schedule(not call.argument("forward_only"), call.argument("num_microbatches"), find)


def _staging(call: UpstreamCall) -> Callable[[], None]:
    """Return what readies new weights to be gathered. With MXFP8 they must be copied to the gradients' buffer."""
    return getattr(call.args[0], "prepare_model_params_for_param_sync", lambda: None)


def config_of(model: Module | Sequence[Module]) -> TransformerConfig:
    """Return a model's `TransformerConfig`."""
    return sys.modules["megatron.core.utils"].get_model_config(chunks_of(model)[0])


MEGATRON = Upstream(
    "megatron-core",
    "megatron.core",
    {
        **seams.SCHEDULE.at(*schedule_sites("model forward_only num_microbatches", _schedule)),
        **seams.WHOLE_SCHEDULE.at(*schedule_sites("model forward_only num_microbatches", _schedule)),
        **seams.MICRO_BATCHES.at(*MICRO_BATCH_SITES),
        **seams.LOGITS.at(*LOGITS_SITES),
        **seams.OPTIMIZER.at(
            *(
                Site(f"{OPTIMIZER}:{kind}Optimizer.step", read=_staging)
                for kind in ("Chained", "MixedPrecision", "FP32")
            ),
            # With an MTP head, SkyRL has a step of its own, which calls this.
            Site(f"{OPTIMIZER}:ChainedOptimizer.step_with_ready_grads", read=_staging),
        ),
    },
    bypass=is_compiling,
)
