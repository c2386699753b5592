"""Synthetic batches of rollouts with uneven lengths, and what a training step on one returns."""

from dataclasses import dataclass
from typing import Any

import torch

from rlpatch.tools.rehearsal.task import GROUP_SIZE, PROMPTS_PER_STEP

PROMPT_WIDTH, RESPONSE_WIDTH = 16, 96


@dataclass(frozen=True)
class Rollouts:
    """A batch of samples, each with a prompt, a response and an advantage."""

    prompts: list[torch.Tensor]
    responses: list[torch.Tensor]
    advantages: torch.Tensor  # one for each sample

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def prompt_width(self) -> int:
        """Return the length that prompts are padded to."""
        return max(PROMPT_WIDTH, *map(len, self.prompts))

    @property
    def response_width(self) -> int:
        """Return the length that responses are padded to."""
        return max(RESPONSE_WIDTH, *map(len, self.responses))

    @property
    def tokens(self) -> int:
        """Return the number of tokens in the batch, without padding."""
        return sum(map(len, (*self.prompts, *self.responses)))


@dataclass(frozen=True)
class StepResult:
    """What one training step computed and logged, and how long it took."""

    log_probs: torch.Tensor  # each response's sum, in the order of the rollouts
    loss: float
    grad_norm: float
    metrics: dict[str, Any]
    update_s: float
    seconds: float = 0.0  # with the log-prob passes


def make_rollouts(seed: int, rows: int = PROMPTS_PER_STEP * GROUP_SIZE, longest: int = RESPONSE_WIDTH) -> Rollouts:
    """Return `rows` unrelated samples. Most responses are short and a few are long, as in a real job."""
    generator = torch.Generator().manual_seed(seed)
    prompt_lengths = torch.randint(4, PROMPT_WIDTH + 1, (rows,), generator=generator)
    response_lengths = 2 + (torch.rand(rows, generator=generator) ** 3 * (longest - 2)).long()
    prompts, responses = (
        [torch.randint(1, 257, (length,), generator=generator) for length in lengths.tolist()]
        for lengths in (prompt_lengths, response_lengths)
    )
    return Rollouts(prompts, responses, torch.randn(rows, generator=generator))


def make_groups(
    seed: int, prompt: int, response: int, dead: float = 0.0, groups: int = PROMPTS_PER_STEP, samples: int = GROUP_SIZE
) -> Rollouts:
    """Return groups of samples that share a prompt. A fraction `dead` of the groups has zero advantages.

    Each length is within a quarter of `prompt` or `response`.
    """
    generator = torch.Generator().manual_seed(seed)

    def text(length: int) -> torch.Tensor:
        drawn = int(torch.randint(length * 3 // 4, length * 5 // 4 + 1, (), generator=generator))
        return torch.randint(1, 257, (drawn,), generator=generator)

    prompts = [shared for shared in [text(prompt) for _ in range(groups)] for _ in range(samples)]
    advantages = torch.randn(groups, samples, generator=generator)
    advantages[torch.randperm(groups, generator=generator)[: round(dead * groups)]] = 0
    return Rollouts(prompts, [text(response) for _ in prompts], advantages.flatten())


def make_conversations(seed: int, turn: int, turns: int = GROUP_SIZE, count: int = PROMPTS_PER_STEP) -> Rollouts:
    """Return one sample for each turn of each conversation, whose prompt is all that came before it."""
    generator = torch.Generator().manual_seed(seed)
    texts = torch.randint(1, 257, (count, 2 * turn * turns), generator=generator)
    cuts = [(text, (2 * number + 1) * turn) for text in texts for number in range(turns)]
    advantages = torch.randn(count, generator=generator).repeat_interleave(turns)
    return Rollouts([text[:cut] for text, cut in cuts], [text[cut : cut + turn] for text, cut in cuts], advantages)


def padded(sequences: list[torch.Tensor], width: int, *, left: bool) -> torch.Tensor:
    """Return the sequences as one tensor, padded with token 0, which none of them contains."""
    margins = ((width - len(sequence), 0) if left else (0, width - len(sequence)) for sequence in sequences)
    return torch.stack(
        [torch.nn.functional.pad(sequence, margin) for sequence, margin in zip(sequences, margins, strict=True)]
    )
