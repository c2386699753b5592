"""Validate the arguments of `logprob_entropy`, without a device sync."""

import math

import torch
from torch import Tensor


def check(logits: Tensor, labels: Tensor) -> None:
    """Raise unless the logits are a float tensor with one integer label for each row, on the same device."""
    for name, given in (("logits", logits), ("labels", labels)):
        if not isinstance(given, Tensor) or given.is_nested:
            raise TypeError(f"{name} must be a plain tensor (for a nested one, pass its values()), not {type(given)}")
    if not logits.is_floating_point():
        raise TypeError(f"logits must be floating point, not {logits.dtype}")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if logits.dim() == 0 or logits.shape[:-1] != labels.shape:
        raise ValueError(f"logits {list(logits.shape)} need one label for each row, not labels {list(labels.shape)}")
    if logits.shape[-1] == 0:
        raise ValueError("the logits' last dimension, the vocabulary, is empty")
    if logits.device != labels.device:
        raise ValueError(f"logits are on {logits.device}, but labels are on {labels.device}")


def check_range(labels: Tensor, vocabulary: Tensor | int) -> None:
    """Raise if a label is beyond the vocabulary. Negative labels are allowed: they mark ignored tokens."""
    _require(labels.long() < vocabulary, "a label is beyond the vocabulary (is it split? then pass `group`)")


def per_row(temperature: float | Tensor, labels: Tensor) -> Tensor | None:
    """Return one temperature for each row, or None if it is the number 1, which saves a pass over the logits."""
    if not isinstance(temperature, Tensor):
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {temperature}")
        if temperature == 1:
            return None
        return torch.full((labels.numel(),), temperature, dtype=torch.float64, device=labels.device)
    if temperature.requires_grad:
        raise ValueError("temperature gets no gradient: detach it")
    if temperature.dim() == labels.dim() + 1:  # shaped to divide the logits
        temperature = temperature.squeeze(-1)
    try:
        temperatures = temperature.to(labels.device).expand(labels.shape)
    except RuntimeError:
        raise ValueError(f"temperature {list(temperature.shape)} does not fit labels {list(labels.shape)}") from None
    _require(temperatures > 0, "temperature must be positive")
    return temperatures.reshape(-1)


def _require(condition: Tensor, message: str) -> None:
    """Raise on a CPU. On a GPU, assert on the device, since reading the condition would wait for it."""
    if condition.device.type != "cpu":
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)
