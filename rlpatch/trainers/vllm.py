"""vLLM's statistics, as they reach the server's process from the engine's core.

Only the core is asked for them. The server's own loggers stay as the trainer has set them, so it prints and exports
nothing new, and does none of its bookkeeping for each request.
"""

import os
import time

from rlpatch import seams
from rlpatch.core import Site, Upstream, UpstreamCall
from rlpatch.seams import DecodeStep

CLIENT, WITH_STATISTICS = "vllm.v1.engine.core_client:AsyncMPClient", ">=0.11"


def _decode_step(call: UpstreamCall) -> DecodeStep | None:
    config, stats, outputs = (
        getattr(call.args[0], "vllm_config", None),
        call.result.scheduler_stats,
        call.result.outputs,
    )
    if config is None or not hasattr(stats, "kv_cache_usage"):
        return None
    drafts, events = stats.spec_decoding_stats, [output.events for output in outputs if output.events]
    return DecodeStep(
        ended=time.time(),
        model=os.path.basename(config.model_config.model.rstrip("/")),
        engine=call.result.engine_index,
        sampled=len(outputs),
        running=max(stats.num_running_reqs, len(outputs)),  # those that have just finished are no longer counted
        waiting=stats.num_waiting_reqs,
        is_drained=not (stats.num_running_reqs or stats.num_waiting_reqs),
        cache=stats.kv_cache_usage,
        preempted=sum(event.type.name == "PREEMPTED" for of_sample in events for event in of_sample),
        drafted=drafts.num_draft_tokens if drafts else 0,
        accepted=drafts.num_accepted_tokens if drafts else 0,
        sample_limit=config.scheduler_config.max_num_seqs,
        is_eager=config.model_config.enforce_eager,
    )


VLLM = Upstream(
    "vllm",
    "vllm",
    {
        **seams.START_ENGINE.at(Site(f"{CLIENT}.__init__", WITH_STATISTICS, "log_stats", lambda _: "log_stats")),
        **seams.DECODE_STEP.at(Site(f"{CLIENT}.get_output_async", WITH_STATISTICS, read=_decode_step)),
    },
)
