"""vLLM in this process, on the CPU platform, with or without the settings that `drafts` gives it."""

import os

from rlpatch.config.engine import Engine
from rlpatch.patches import drafts
from rlpatch.tools.rehearsal import platform
from rlpatch.tools.rehearsal.engines import vllm


def speculative_config(tokens=3):
    engine = Engine("vllm", {}, {}, [], "arguments", "", holds_memory_in_training=False)
    settings = drafts.settings_for(engine, {"tokens": tokens})
    return {key.removeprefix(f"{engine.drafts_key}."): value for key, value in settings.items()}


def install():
    """Switch the platform on. Call this before torch is imported."""
    os.environ.update(vllm.VARIABLES, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    platform.install("vllm")


def start(model, *, with_drafts, **arguments):
    """Return an `LLM` that reports log-probs as both trainers have it do."""
    install()
    from vllm import LLM

    usual = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "distributed_executor_backend": "uni"}
    usual |= {"generation_config": "vllm", "seed": 0}
    return LLM(str(model), speculative_config=speculative_config() if with_drafts else None, **usual | arguments)
