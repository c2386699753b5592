"""How much memory one micro-batch's logits take on a GPU."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlpatch.check.job import Job, UnknownError, known
from rlpatch.check.sizes import ACTOR, MODEL, Skyrl, Verl, sizes_of
from rlpatch.trainers import model_config

GB = 1e9
WITH_PATCH = 1.1  # copies of the logits
# For a model whose config.json is not on this machine. The first match counts.
_VOCABULARIES = {
    r"qwen-?3[._]5": 248_320,
    r"qwen-?2(\.5)?-(\w+-)?(7|14|32|72)b|qwq": 152_064,
    r"qwen": 151_936,
    r"llama-?3": 128_256,
    r"llama-?2": 32_000,
    r"gemma-?3": 262_208,
    r"gemma-?2": 256_000,
    r"deepseek-(v3|r1)": 129_280,
    r"deepseek-(v2|moe|llm)": 102_400,
    r"moonlight": 163_840,
    r"gpt-oss": 201_088,
}


@dataclass(frozen=True)
class Logits:
    tokens: int
    vocabulary: int
    split: int
    copies: float | None  # at the stock trainer's peak, the logits included; None if it was not measured
    patchable: bool

    @property
    def size(self) -> float:
        return self.tokens * self.vocabulary / self.split * 2 / GB

    def __str__(self) -> str:
        split = f" / TP {self.split}" if self.split > 1 else ""
        return f"{self.size:.1f} GB ({self.tokens:,} tokens x {self.vocabulary:,} vocabulary{split} x 2 bytes)"


def logits_of(job: Job) -> Logits:
    sizes = sizes_of(job)
    copies, patchable = stock_copies(job), isinstance(sizes, Verl) or (isinstance(sizes, Skyrl) and sizes.megatron)
    return Logits(sizes.tokens, _vocabulary(job, sizes.model_key), sizes.vocabulary_split, copies, patchable)


def stock_copies(job: Job) -> float | None:
    """In 16-bit logits. Megatron casts them to fp32 first, so there each copy counts twice."""
    sizes = sizes_of(job)
    if isinstance(sizes, Verl):
        if job.get(f"{MODEL}.use_fused_kernels") and (sizes.fsdp or job.get(f"{MODEL}.use_remove_padding", True)):
            raise UnknownError  # they never hold the whole logits
        if sizes.megatron:
            return 8 if trains_entropy(job) else 4
        return 2 if not trains_entropy(job) else 3 if job.get(f"{ACTOR}.use_torch_compile") else 7
    if isinstance(sizes, Skyrl):
        if job.get("trainer.fused_lm_head_logprob"):
            raise UnknownError
        return None if not sizes.megatron else 10 if job.get("trainer.algorithm.use_entropy_loss") else 4
    return None


def trains_entropy(job: Job) -> bool:
    return bool(job.get(f"{ACTOR}.entropy_coeff") or job.get(f"{ACTOR}.calculate_entropy"))


def model_name(job: Job, key: str) -> str:
    """As much of it as is known: a path often starts with a folder from outside the script."""
    setting = job.launch.settings.get(key)
    return setting.text or str(setting.value) if setting else str(job.defaults.get(key, ""))


def model_facts(name: str) -> Mapping[str, Any]:
    try:
        return model_config.read(name) if name else {}
    except (RuntimeError, TypeError):  # another user's home, or a config.json that holds no object
        return {}


def _vocabulary(job: Job, model_key: str) -> int:
    name = model_name(job, model_key)
    config = model_facts(name)
    stated = known(lambda: job.size("--padded-vocab-size")) or known(lambda: job.size("--vocab-size"))
    listed = next((size for family, size in _VOCABULARIES.items() if re.search(family, name, re.I)), None)
    size = stated or config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size") or listed
    if not isinstance(size, int):
        raise UnknownError
    return size
