"""Log-probs and entropy with almost no memory beyond the logits. torch is imported at the first call."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

__all__ = ["logprob_entropy"]


def logprob_entropy(
    logits: Tensor,
    labels: Tensor,
    temperature: float | Tensor = 1.0,
    group: ProcessGroup | None = None,
    *,
    overwrite: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return each label's log-prob and each token's entropy under `softmax(logits / temperature)`, in fp32.

    `logits` is `[..., vocabulary]` and `labels` is `[...]`. A negative label gets log-prob 0 and no gradient.
    `temperature` is a number, or a tensor that broadcasts to `labels`. With `group`, each rank holds one
    slice of the vocabulary, in rank order, and the same labels.

    Backward writes the gradient over `logits`, unless they are a leaf or `overwrite` is false.
    """
    from rlpatch.ops import direct

    return direct.logprob_entropy(logits, labels, temperature, group, overwrite=overwrite)  # type: ignore[no-any-return]
