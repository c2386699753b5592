"""The model's own logits behind its lazy tensors, with the ops recorded on those and the softmaxes computed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlpatch.ops import holders
from rlpatch.ops.notes import Memory, Value
from rlpatch.ops.softmax import Softmax, SoftmaxStats

if TYPE_CHECKING:
    from torch.autograd.function import FunctionCtx
    from torch.autograd.graph import GradientEdge, Node

    from rlpatch.ops.division import Division


class _RecordedOp(NamedTuple):
    result: Value
    function: Callable[..., Any]
    arguments: Any  # with a Value for each lazy tensor
    with_gradient: bool


@dataclass
class _GradientRoute:
    """How the gradient of statistics that were computed lazily gets back to the logits, if a replay follows."""

    edge: GradientEdge | None
    stats: SoftmaxStats | None = None  # recomputed from the real tensor by a replay
    is_reached: bool = False  # by backward


@dataclass
class _Softmaxes:
    """The softmaxes that have been computed from the logits without a replay."""

    softmaxes: list[tuple[object, Softmax]] = field(default_factory=list)  # each with its divisions
    routes: list[_GradientRoute] = field(default_factory=list)

    @property
    def has_backward_begun(self) -> bool:
        """Return whether backward has reached any of them."""
        return any(route.is_reached for route in self.routes)


def real_softmax_stats(logits: Tensor, columns: Tensor | None, copy: bool) -> SoftmaxStats:
    """Return the softmax statistics of a real tensor. With `copy`, the caller may change it before backward."""
    private = logits.clone() if copy and logits.requires_grad and torch.is_grad_enabled() else logits
    flat = Softmax(private).stats(None if columns is None else columns.reshape(-1))
    return SoftmaxStats(*(part.view(logits.shape[:-1]) for part in flat))


class Source:
    """Holds one micro-batch's logits and the ops recorded on its lazy tensors, until a replay runs those ops."""

    def __init__(self, logits: Tensor, on_read: Callable[[str], None]) -> None:
        # Only an alias is kept, so any other tensor on that memory is someone else's.
        self.logits: Tensor = _Alias.apply(logits)
        self.on_read, self.tracks_gradient = on_read, self.logits.requires_grad
        self.edge = torch.autograd.graph.get_gradient_edge(self.logits) if self.tracks_gradient else None
        self._originals = [weakref.ref(tensor) for tensor in (logits, logits._base) if tensor is not None]
        matrix_shape = torch.Size((logits.shape[:-1].numel(), logits.shape[-1]))
        rows = torch.arange(matrix_shape[0], device=logits.device).view(*logits.shape[:-1], 1)
        self.root = Value(rows, Memory(), logits.dtype, matrix_shape)
        self._is_inference = logits.is_inference()
        self._ops: list[_RecordedOp] = []
        self._computed = _Softmaxes()

    @property
    def is_replayed(self) -> bool:
        """Return whether the recorded ops have been run, so that every lazy tensor has a real one."""
        return self.root.real is not None

    @property
    def is_held_elsewhere(self) -> bool:
        """Return whether other code has a tensor on the logits' storage. This is checked only before the first op.

        The logits cannot then stay lazy: that code would see an in-place division, and could change what a copy is made
        from.
        """
        is_untouched = not self._ops and not self._computed.softmaxes
        return is_untouched and not holders.is_sole_holder(self.logits)

    def record(self, result: Value, function: Callable[..., Any], arguments: Any) -> None:
        """Record an op for the replay. Its tensor arguments are cloned, since the caller may change them."""
        kept = tree_map_only(Tensor, Tensor.clone, arguments)
        self._ops.append(_RecordedOp(result, function, kept, torch.is_grad_enabled()))

    def softmax_stats(self, value: Value, columns: Tensor | None, copy: bool) -> SoftmaxStats:
        """Return a value's softmax statistics without a replay, equal bit for bit to those of its real tensor."""
        rows, (count, width) = value.rows[..., 0], value.logits_shape
        by_row = None if columns is None else rows.new_full((count + 1,), -1).index_put_((rows,), columns)[:-1]
        softmax = self._softmax(value.memory.divisions, needs_labels=columns is not None)
        parts = zip(softmax.stats(by_row), (0, width, 0, 0), strict=True)  # each with its value for a row of zeros
        stats = SoftmaxStats(*(torch.cat([part, part.new_full((1,), blank)])[rows] for part, blank in parts))
        if not stats.total.requires_grad:
            return stats
        route, computed = _GradientRoute(self.edge), self._computed
        computed.routes.append(route)

        def recompute_stats(logits: Tensor, columns: Tensor | None) -> None:
            if not computed.has_backward_begun:
                route.stats = real_softmax_stats(logits, columns, copy)

        self.record(value.copied(rows), recompute_stats, (value, columns))
        return SoftmaxStats(stats.top, *_RouteGradient.apply(self.logits, route, *stats[1:]))

    def replay(self) -> None:
        """Run the recorded ops, once, and give each value its real tensor."""
        if self.is_replayed:
            return
        with self._in_model_modes():
            root = self._tensor_to_replay_on()
            real_tensors = {self.root: root}
            for result, function, arguments, with_gradient in self._ops:
                with torch.set_grad_enabled(with_gradient):
                    real_tensors[result] = function(*tree_map_only(Value, real_tensors.__getitem__, arguments))
        for value, tensor in real_tensors.items():
            value.real, value.rows = tensor, value.rows.to("meta")  # only its shape is needed from now on
        if self.edge is not None:
            _run_last_in_backward([tensor for tensor in real_tensors.values() if tensor is not None], self.edge.node)
        self.logits, self._ops, self._computed = None, [], _Softmaxes()

    def gradient_from(self, edge: GradientEdge, gradient: Tensor) -> Tensor:
        """Backpropagate a gradient from a replayed tensor's edge to the logits, and return theirs."""
        if self.edge is None:
            return gradient
        return torch.autograd.grad([edge], [self.edge], [gradient], retain_graph=True)[0]

    def _tensor_to_replay_on(self) -> Tensor:
        """Return a tensor of the logits on which in-place ops have the effects that they would have had in stock."""
        if self._computed.has_backward_begun:  # backward still needs the logits unchanged
            return self.logits.clone()
        held = [original for reference in self._originals if (original := reference()) is not None]
        if not held or not self.is_held_elsewhere:
            # A change in place drops a view's gradient hooks, so a view must stay one.
            return self.logits[...] if len(self._originals) > 1 else self.logits
        self.edge = None  # a change in place must now show in the holder's history too, so the alias is left out
        return held[0].as_strided(self.logits.shape, self.logits.stride(), self.logits.storage_offset())

    def _softmax(self, divisions: tuple[Division, ...], needs_labels: bool) -> Softmax:
        """Return the softmax for these divisions, reusing one unless its labels are already taken."""
        for its_divisions, softmax in self._computed.softmaxes:
            if its_divisions is divisions and not (needs_labels and softmax.has_labels):
                return softmax
        with self._in_model_modes():
            self._computed.softmaxes.append((divisions, Softmax(self.logits, divisions)))
        return self._computed.softmaxes[-1][1]

    @contextlib.contextmanager
    def _in_model_modes(self) -> Iterator[None]:
        """Restore the inference and grad modes that the model ran in, whatever the caller's are."""
        with (
            torch.inference_mode(self._is_inference),
            torch.set_grad_enabled(self.tracks_gradient),
            holders.saving_plainly(),
        ):
            yield


def _run_last_in_backward(replayed: list[Tensor], first: Node) -> None:
    """Give the replayed ops' autograd nodes the sequence number of `first`, so that backward runs them last.

    Backward runs the newest nodes first, and frees them, but older nodes still need these.
    """
    waiting = [owner.grad_fn for tensor in replayed for owner in (tensor, tensor._base) if owner is not None]
    seen = {first, None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            node._set_sequence_nr(first._sequence_nr())
            waiting.extend(earlier for earlier, _ in node.next_functions)


class _Alias(torch.autograd.Function):
    """A second tensor on the same storage. It is not a view, so changing it in place leaves its node in the graph."""

    @staticmethod
    def forward(ctx: FunctionCtx, logits: Tensor) -> Tensor:
        """Return the alias."""
        return logits.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> Tensor:
        """Pass the gradient through unchanged."""
        return gradient


class _RouteGradient(torch.autograd.Function):
    """After a replay, sends the statistics' gradient through the real tensor, where a hook may be waiting for it."""

    @staticmethod
    def forward(ctx: FunctionCtx, logits: Tensor, route: _GradientRoute, *parts: Tensor) -> tuple[Tensor, ...]:
        """Return copies of the statistics."""
        ctx.route = route
        ctx.set_materialize_grads(False)
        return tuple(part.clone() for part in parts)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """Pass the gradients on to the lazy softmax, or after a replay through the recomputed statistics."""
        route: _GradientRoute = ctx.route
        route.is_reached = True
        if route.stats is None:
            return None, None, *gradients
        pairs = [pair for pair in zip(route.stats[1:], gradients, strict=True) if pair[1] is not None]
        parts, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            route.stats = None
        return torch.autograd.grad(parts, route.edge, given, retain_graph=True)[0], None, None, None, None
