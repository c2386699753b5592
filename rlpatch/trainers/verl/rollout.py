"""verl's adapters for vLLM and SGLang, which were reorganised in 0.6 and again in 0.7."""

from rlpatch import seams
from rlpatch.core import Site

MANAGERS, IN_PROCESS, SERVERS = "<0.6", ">=0.6,<0.7", ">=0.7.1"
VLLM = "verl.workers.rollout.vllm_rollout"
SGLANG = "verl.workers.rollout.sglang_rollout"
VLLM_MANAGERS = {
    "verl.workers.sharding_manager.megatron_vllm:MegatronVLLMShardingManager": MANAGERS,
    "verl.workers.sharding_manager.fsdp_vllm:FSDPVLLMShardingManager": MANAGERS,
}
SGLANG_MANAGERS = {
    "verl.workers.sharding_manager.megatron_sglang:MegatronSGLangShardingManager": MANAGERS,
    "verl.workers.sharding_manager.fsdp_sglang:FSDPSGLangShardingManager": MANAGERS,
}
SYNCHRONOUS = {f"{VLLM}.vllm_rollout_spmd:vLLMRollout": "<0.7", f"{SGLANG}.sglang_rollout:SGLangRollout": "<0.7"}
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


def _methods(classes: dict[str, str], method: str, phase: str, takes: str = "") -> list[Site[str]]:
    """Return a site for this method of each class. `classes` gives the releases that have each."""
    return [Site(f"{name}.{method}", releases, takes, lambda _: phase) for name, releases in classes.items()]


ROLLOUT_SITES = {
    **seams.SPAWN_ENGINE.at(Site(f"{SGLANG}.async_sglang_server:SGLangHttpServer.launch_server", ">=0.6")),
    **seams.WEIGHT_SYNC.at(
        *(Site(f"{manager}.__enter__", MANAGERS) for manager in VLLM_MANAGERS),
        *(Site(f"{manager}.wake_up", MANAGERS) for manager in SGLANG_MANAGERS),
    ),
    **seams.ROLLOUT.at(
        *_methods(ADAPTERS, "resume", "rollout_wake", takes="tags"),
        *_methods(HTTP_SERVERS, "wake_up", "rollout_wake"),
        *_methods(ADAPTERS, "release", "rollout_sleep"),
        *_methods(HTTP_SERVERS, "sleep", "rollout_sleep"),
        *_methods(VLLM_MANAGERS, "__exit__", "rollout_sleep"),
        *_methods(SGLANG_MANAGERS, "sleep", "rollout_sleep"),
        *_methods(ADAPTERS, "update_weights", "weight_transfer", takes="weights"),
        *_methods(SGLANG_MANAGERS, "update_weights", "weight_transfer", takes="params"),
        *_methods(HTTP_SERVERS, "generate", "generate", takes="prompt_ids"),
        *_methods(SYNCHRONOUS, "generate_sequences", "generate", takes="prompts"),
    ),
}
