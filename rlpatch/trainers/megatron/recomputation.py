"""Keep the activations of a decoder's last layers, where Megatron would recompute them in the backward pass.

Under full recomputation the decoder hands each layer to `CheckpointFunction`. For a layer that is kept, the function is
simply called. No setting changes, so an MTP head, a vision tower and the trainer's own figures are as in stock. The
last layers are the ones to keep, since the backward pass frees them before it recomputes the others.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlpatch.core.bindings import overridden
from rlpatch.planning.memory import Kept, Load
from rlpatch.telemetry import device
from rlpatch.trainers.megatron.settings import REPLAYS_ROUTES

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def checkpoints_in(decoder: Module) -> int:
    """Return how many checkpoints the decoder makes in a forward pass. Each usually holds one layer."""
    config, layers = decoder.config, len(decoder.layers)
    if config.recompute_method == "block":
        return int(min(config.recompute_num_layers, layers))
    return int(-(-layers // config.recompute_num_layers))


@dataclass
class _Forward:
    """One micro-batch's way through one model chunk."""

    index: int  # of the micro-batch
    left: int  # checkpoints
    is_inside_layer: bool = False
    kept_bytes: list[int] = field(default_factory=list)


@dataclass
class Keeper:
    """Keeps layers in one pass, and measures them. It implements `rlpatch.batching.interfaces.LayerKeeper`."""

    decoders: list[Module]
    loads: Sequence[Load]
    counts: list[int] = field(default_factory=list)
    kept: dict[int, Kept] = field(default_factory=dict)
    checkpoints: int = 0  # that stock would have made, weighted by their tokens
    avoided: int = 0

    def __post_init__(self) -> None:
        by_size = sorted(range(len(self.loads)), key=self.loads.__getitem__)
        self._measured = {by_size[0], by_size[-1]}  # reading the allocator takes time, and these two tell the most
        self._bytes: dict[int, dict[int, int]] = defaultdict(dict)  # by micro-batch, and by layer from the last
        self._index = self._in_flight = 0

    def keep(self, counts: list[int]) -> None:
        """Set how many layers each micro-batch keeps."""
        config = self.decoders[0].config
        # A recomputed router takes its routes from a queue, so it must be recomputed for all micro-batches or none.
        replays = any(getattr(config, name, None) for name in REPLAYS_ROUTES)
        self.counts = [min(counts)] * len(counts) if replays else counts

    def expect(self, index: int) -> None:
        """Announce the next micro-batch."""
        self._index = index

    def layer_bytes(self) -> dict[int, list[int]]:
        """Return what each layer holds, from the last to the first, for the micro-batches that were measured."""
        layers = range(max(map(checkpoints_in, self.decoders)))
        return {
            index: [by_layer[layer] for layer in layers]
            for index, by_layer in self._bytes.items()
            if len(by_layer) == len(layers)
        }

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Return a context in which the decoders keep their last layers."""
        with contextlib.ExitStack() as stack:
            for decoder in self.decoders:
                forward = functools.partial(self._forward, decoder.forward, checkpoints_in(decoder))
                stack.enter_context(overridden(decoder, "forward", forward))
            yield

    def _forward(self, original: Callable[..., Any], checkpoints: int, /, *args: Any, **kwargs: Any) -> Any:
        if not sys.modules["torch"].is_grad_enabled():
            return original(*args, **kwargs)
        function = sys.modules["megatron.core.tensor_parallel.random"].CheckpointFunction
        checkpoint = functools.partial(self._checkpoint, function.apply, _Forward(self._index, checkpoints))
        with overridden(function, "apply", staticmethod(checkpoint)):
            return original(*args, **kwargs)

    def _checkpoint(
        self, apply: Callable[..., Any], forward: _Forward, run: Callable[..., Any], distribute: bool, *args: Any
    ) -> Any:
        """Take the place of `CheckpointFunction.apply` while a decoder runs."""
        if forward.is_inside_layer or forward.left <= 0:
            return apply(run, distribute, *args)
        forward.left, forward.is_inside_layer = forward.left - 1, True
        layer, tokens = forward.left, self.loads[forward.index].computed
        self.checkpoints += tokens
        try:
            # If no input needs a gradient, stock's checkpoint gives the layer's weights none, and neither may we.
            if layer < self.counts[forward.index] and any(getattr(arg, "requires_grad", False) for arg in args):
                self.avoided += tokens
                return self._keep(forward, layer, run, args)
            if forward.index in self._measured:
                run = functools.partial(self._recompute, forward.index, layer, run)
            return apply(run, distribute, *args)
        finally:
            forward.is_inside_layer = False

    def _keep(self, forward: _Forward, layer: int, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        outputs, held = self._measure(forward.index, layer, run, args)
        forward.kept_bytes.append(held)
        self._in_flight += held
        hidden = outputs[0] if isinstance(outputs, tuple) else outputs
        if layer == 0 and hidden.requires_grad:
            hidden.register_hook(functools.partial(self._begin_backward, forward))
        return outputs

    def _recompute(self, index: int, layer: int, run: Callable[..., Any], *args: Any) -> Any:
        """Run a checkpointed layer. Its second run, in the backward pass, shows what keeping it would take."""
        return self._measure(index, layer, run, args)[0] if sys.modules["torch"].is_grad_enabled() else run(*args)

    def _measure(self, index: int, layer: int, run: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, int]:
        """Run a layer, and return its outputs and the bytes that it holds beyond those that a checkpoint would."""
        before = device.allocated()
        outputs = run(*args)
        held = max(device.allocated() - before - args[0].nbytes, 0)
        if index in self._measured:
            self._bytes[index][layer] = max(held, self._bytes[index].get(layer, 0))  # over the chunks
        return outputs, held

    def _begin_backward(self, forward: _Forward, _: Tensor) -> None:
        now = Kept(self._in_flight, max(forward.kept_bytes))
        self.kept[forward.index] = min(now, self.kept.get(forward.index, now))
        self._in_flight -= sum(forward.kept_bytes)
