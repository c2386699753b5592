"""Free what an MoE layer has recomputed, once its backward pass is over.

Why: the token dispatcher keeps the router's probabilities until its next forward pass. Under recomputation their
autograd graph leads back to the layer's input, which holds its own gradient. So every MoE layer keeps two tensors of
hidden states on the device, through the rest of backward and through the rollout (verl PR 5251, Megatron-LM PR 3267).
Remove when: the oldest supported megatron-core lets go of them, as 0.21 does.
"""

from rlpatch.core import Call, Site
from rlpatch.patches.backports.state import Backports

DONE = "freed the MoE router's recomputed graph"
COMBINE: Site[None] = Site(
    "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher.combine_postprocess"
)


def detach_probabilities(combine: Call[None, Backports]) -> object:
    """Leave the dispatcher only the probabilities' values once it is done. The layer's output has their graph."""
    result, dispatcher = combine.proceed(), combine.args[0]
    probabilities = getattr(dispatcher, "probs", None)
    if dispatcher.config.recompute_granularity and probabilities is not None and probabilities.requires_grad:
        dispatcher.probs = probabilities.detach()
        combine.state.done.add(DONE)
    return result


WRAPS = COMBINE.to(detach_probabilities)
