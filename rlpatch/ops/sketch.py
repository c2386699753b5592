"""A count sketch: a few thousand numbers that keep the norms of, and distances between, gradients of any size."""

import random

import torch
from torch import Tensor

WIDTH = 4099  # a prime, so that no layer's width is in step with it; norms come out within about 1%
MOST_ROWS = 256
PIECES = 16  # at least, so that the temporaries take far less memory than the values


class Sketch:
    """Adds each element to one of `WIDTH` sums, with a random sign. Equal seeds and shapes draw equal signs."""

    def __init__(self, seed: int) -> None:
        self._offsets, self._seed = random.Random(seed), seed
        self._signs = torch.empty(0)
        self.sums = torch.zeros(WIDTH, dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        """Add a contiguous tensor to `sums`, a piece at a time."""
        size = WIDTH * min(max(values.numel() // (PIECES * WIDTH), 1), MOST_ROWS)
        if len(self._signs) < 2 * size:
            drawn = torch.randint(2, (2 * size,), dtype=torch.int8, generator=torch.Generator().manual_seed(self._seed))
            self._signs = drawn.mul_(2).sub_(1).to(values.device)
        sums = values.new_zeros(WIDTH, dtype=torch.float64)
        for part in values.detach().view(-1).split(size):
            start = self._offsets.randrange(size)
            signed = part.float() * self._signs[start : start + len(part)]
            whole = len(signed) // WIDTH * WIDTH
            sums += signed[:whole].view(-1, WIDTH).sum(0)
            sums[: len(signed) - whole] += signed[whole:]
        self.sums += sums.cpu()
