"""SGLang's statistics, which only its scheduler's own process has."""

import os
import time
from typing import Any

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.seams import DecodeStep

MANAGERS, READ_RELEASES = "sglang.srt.managers", ">=0.4.10,<=0.5.12"


def _cache_use(scheduler: Any) -> float:
    if hasattr(scheduler, "get_pool_stats"):
        return float(scheduler.get_pool_stats().get_max_pool_usage())
    has_two_pools = getattr(scheduler, "is_hybrid", False) or getattr(scheduler, "is_hybrid_gdn", False)
    return 0.0 if has_two_pools else float(scheduler._get_token_info()[1])


def _decode_step(call: UpstreamCall) -> DecodeStep | None:
    scheduler, batch, result = call.args[0], call.argument("batch"), call.argument("result")
    if scheduler.attn_tp_rank or scheduler.pp_rank or not batch.reqs:  # the other ranks run the same batch
        return None
    settings, running = scheduler.server_args, scheduler.running_batch.reqs
    is_drafting = bool(settings.speculative_algorithm) and batch.forward_mode.is_decode()
    accepted = getattr(result, "num_correct_drafts", None) or getattr(result, "num_accepted_tokens", None) or 0
    return DecodeStep(
        ended=time.time(),
        model=os.path.basename(settings.model_path.rstrip("/")),
        engine=scheduler.gpu_id,
        sampled=len(batch.reqs),
        running=max(len(batch.reqs), len(running)),
        waiting=len(scheduler.waiting_queue),
        is_drained=not scheduler.waiting_queue and all(sample.finished() for sample in (*batch.reqs, *running)),
        cache=_cache_use(scheduler),
        preempted=0,  # see `seams.PREEMPT`
        drafted=len(batch.reqs) * (settings.speculative_num_draft_tokens - 1) if is_drafting else 0,
        accepted=int(accepted) if is_drafting else 0,
        sample_limit=scheduler.max_running_requests,
        is_eager=settings.disable_cuda_graph,
    )


SGLANG = Upstream(
    "sglang",
    "sglang",
    {
        **seams.DECODE_STEP.at(
            Site(f"{MANAGERS}.scheduler:Scheduler.process_batch_result", READ_RELEASES, "batch result", _decode_step)
        ),
        **seams.PREEMPT.at(Site(f"{MANAGERS}.schedule_batch:Req.reset_for_retract", READ_RELEASES)),
    },
)
