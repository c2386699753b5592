"""verl's adapters for vLLM and SGLang, which were reorganised in 0.6 and again in 0.7."""

from rlpatch import seams
from rlpatch.core import Site

MANAGERS, IN_PROCESS, SERVERS = "<0.6", ">=0.6,<0.7", ">=0.7.1"
VLLM = "verl.workers.rollout.vllm_rollout"
SGLANG = "verl.workers.rollout.sglang_rollout"
VLLM_MANAGERS = (
    "verl.workers.sharding_manager.megatron_vllm:MegatronVLLMShardingManager",
    "verl.workers.sharding_manager.fsdp_vllm:FSDPVLLMShardingManager",
)
SGLANG_MANAGERS = (
    "verl.workers.sharding_manager.megatron_sglang:MegatronSGLangShardingManager",
    "verl.workers.sharding_manager.fsdp_sglang:FSDPSGLangShardingManager",
)
# These live in the training workers, and each has resume, release and update_weights.
ADAPTERS = {
    f"{VLLM}.vllm_rollout_spmd:vLLMRollout": IN_PROCESS,
    f"{VLLM}.vllm_rollout_spmd:vLLMAsyncRollout": IN_PROCESS,
    f"{SGLANG}.sglang_rollout:SGLangRollout": IN_PROCESS,
    f"{VLLM}.vllm_rollout:ServerAdapter": SERVERS,
    f"{SGLANG}.sglang_rollout:ServerAdapter": ">=0.6",
}
# These are Ray actors of their own, and each has wake_up, sleep and generate.
HTTP_SERVERS = {
    f"{VLLM}.vllm_async_server:AsyncvLLMServer": MANAGERS,
    f"{VLLM}.vllm_async_server:vLLMHttpServerBase": ">=0.6.1,<0.7.1",
    f"{VLLM}.vllm_async_server:vLLMHttpServer": SERVERS,
    f"{SGLANG}.async_sglang_server:AsyncSGLangServer": MANAGERS,
    f"{SGLANG}.async_sglang_server:SGLangHttpServer": ">=0.6",
}


def _each(classes: dict[str, str], method: str, takes: str = "") -> list[Site[None]]:
    return [Site(f"{name}.{method}", releases, takes) for name, releases in classes.items()]


ROLLOUT_SITES = {
    **seams.WEIGHT_SYNC.at(
        *(Site(f"{manager}.__enter__", MANAGERS) for manager in VLLM_MANAGERS),
        *(Site(f"{manager}.wake_up", MANAGERS) for manager in SGLANG_MANAGERS),
    ),
    **seams.ROLLOUT_WAKE.at(*_each(ADAPTERS, "resume", "tags"), *_each(HTTP_SERVERS, "wake_up")),
    **seams.ROLLOUT_SLEEP.at(
        *_each(ADAPTERS, "release"),
        *_each(HTTP_SERVERS, "sleep"),
        *(Site(f"{manager}.__exit__", MANAGERS) for manager in VLLM_MANAGERS),
        *(Site(f"{manager}.sleep", MANAGERS) for manager in SGLANG_MANAGERS),
    ),
    **seams.WEIGHT_TRANSFER.at(
        *_each(ADAPTERS, "update_weights", "weights"),
        *(Site(f"{manager}.update_weights", MANAGERS, "params") for manager in SGLANG_MANAGERS),
    ),
    **seams.GENERATE.at(
        *_each(HTTP_SERVERS, "generate", "prompt_ids"),
        Site(f"{VLLM}.vllm_rollout_spmd:vLLMRollout.generate_sequences", "<0.7", "prompts"),
        Site(f"{SGLANG}.sglang_rollout:SGLangRollout.generate_sequences", "<0.7", "prompts"),
    ),
}
