import math

import torch

from rlpatch.ops import logprob_entropy


def example(shape, width, dtype=torch.float32, masked=False):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(*shape, width, generator=generator)
    labels = torch.randint(width, shape, generator=generator)
    if masked:
        hidden = torch.rand(logits.shape, generator=generator) < 0.3
        logits[hidden.scatter(-1, labels[..., None], False)] = -math.inf
    return logits.to(dtype), labels


def float64(logits, labels, temperature=1.0):
    divisor = temperature[..., None].double() if torch.is_tensor(temperature) else temperature
    log_probs = (logits.double().clamp(min=-1e9) / divisor).log_softmax(-1)
    return log_probs.gather(-1, labels[..., None].long())[..., 0], -(log_probs.exp() * log_probs).sum(-1)


def run(function, logits):
    """Return both outputs, and the gradient of a loss that weights each row differently."""
    leaf = logits.clone().requires_grad_()
    log_probs, entropy = function(leaf * 1)
    weights = torch.linspace(-1, 2, log_probs.numel()).view(log_probs.shape)
    (weights * log_probs + (1 - weights) * entropy).sum().backward()
    return log_probs.detach(), entropy.detach(), leaf.grad


def assert_matches_float64(logits, labels, temperature):
    *ours, gradient = run(lambda x: logprob_entropy(x, labels, temperature), logits)
    *exact, exact_gradient = run(lambda x: float64(x, labels, temperature), logits)
    assert [output.dtype for output in ours] == [torch.float32] * 2
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-5, check_dtype=False)
    torch.testing.assert_close(gradient, exact_gradient)
