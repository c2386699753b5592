"""How much memory one micro-batch's logits take on a GPU."""

import re
from dataclasses import dataclass

from rlpatch.config.lookup import UnknownError
from rlpatch.job import Job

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
    """The shape of one micro-batch's logits on one GPU, and how many copies of them the trainer makes."""

    tokens: int
    vocabulary: int
    split: int
    copies: float | None  # at the stock trainer's peak, the logits included; None if it was not measured
    patchable: bool

    @property
    def size(self) -> float:
        """Return the GB that one copy takes in 16 bits."""
        return self.tokens * self.vocabulary / self.split * 2 / GB

    @property
    def formula(self) -> str:
        """Return the arithmetic behind `size`, for a message."""
        split = f" / TP {self.split}" if self.split > 1 else ""
        return f"{self.tokens:,} tokens x {self.vocabulary:,} vocabulary{split} x 2 bytes"


def logits_of(job: Job) -> Logits:
    """Return the job's logits. Raise `UnknownError` if its head is fused or its vocabulary is unknown."""
    listed = (size for family, size in _VOCABULARIES.items() if re.search(family, job.model.name, re.I))
    vocabulary = job.vocabulary or next(listed, None)
    if job.fused_head or not isinstance(vocabulary, int):
        raise UnknownError
    return Logits(job.tokens, vocabulary, job.vocabulary_split, job.logits_copies, job.has_known_workers)
