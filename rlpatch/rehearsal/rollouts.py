"""A made-up batch of rollouts with uneven lengths, and what a training step on it returns."""

from dataclasses import dataclass
from typing import Any

import torch

from rlpatch.rehearsal.task import GROUP_SIZE, PROMPTS_PER_STEP

PROMPT_WIDTH, RESPONSE_WIDTH = 16, 96


@dataclass(frozen=True)
class Rollouts:
    prompts: list[torch.Tensor]
    responses: list[torch.Tensor]
    advantages: torch.Tensor  # one for each row

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def response_width(self) -> int:
        return max(RESPONSE_WIDTH, *map(len, self.responses))

    @property
    def tokens(self) -> int:
        return sum(map(len, (*self.prompts, *self.responses)))


@dataclass(frozen=True)
class StepResult:
    log_probs: torch.Tensor  # each response's sum, in the order of the rollouts
    loss: float
    grad_norm: float
    metrics: dict[str, Any]
    update_s: float


def make_rollouts(seed: int, rows: int = PROMPTS_PER_STEP * GROUP_SIZE, longest: int = RESPONSE_WIDTH) -> Rollouts:
    """Most responses are short and a few are long, as in a real job."""
    generator = torch.Generator().manual_seed(seed)
    prompt_lengths = torch.randint(4, PROMPT_WIDTH + 1, (rows,), generator=generator)
    response_lengths = 2 + (torch.rand(rows, generator=generator) ** 3 * (longest - 2)).long()
    prompts, responses = (
        [torch.randint(1, 257, (length,), generator=generator) for length in lengths.tolist()]
        for lengths in (prompt_lengths, response_lengths)
    )
    return Rollouts(prompts, responses, torch.randn(rows, generator=generator))


def padded(rows: list[torch.Tensor], width: int, left: bool) -> torch.Tensor:
    """Token 0 is the padding, and no row contains it."""
    margins = ((width - len(row), 0) if left else (0, width - len(row)) for row in rows)
    return torch.stack([torch.nn.functional.pad(row, margin) for row, margin in zip(rows, margins, strict=True)])
