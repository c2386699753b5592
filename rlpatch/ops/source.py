"""The model's own logits behind its stand-ins: the notes made on those, and the scores taken so far."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlpatch.ops import holders
from rlpatch.ops.notes import Memory, Value
from rlpatch.ops.softmax import Share, Softmax


class _Note(NamedTuple):
    result: Value
    function: Callable[..., Any]
    arguments: Any  # with a Value for each stand-in
    with_gradient: bool


@dataclass
class _Detour:
    """A score that was taken before a replay, taken again from the real tensor."""

    edge: Any
    share: Share | None = None
    is_passed: bool = False  # by backward


@dataclass
class _Scores:
    softmaxes: list[tuple[object, Softmax]] = field(default_factory=list)  # each with its divisions
    detours: list[_Detour] = field(default_factory=list)

    @property
    def has_backward_begun(self) -> bool:
        return any(each.is_passed for each in self.detours)


def real_share(logits: Tensor, columns: Tensor | None, copy: bool) -> Share:
    """With `copy`, the logits may be changed before backward."""
    own = logits.clone() if copy and logits.requires_grad and torch.is_grad_enabled() else logits
    flat = Softmax(own).share(None if columns is None else columns.reshape(-1))
    return Share(*(part.view(logits.shape[:-1]) for part in flat))


class Source:
    def __init__(self, logits: Tensor, on_read: Callable[[str], None]) -> None:
        # Only an alias is kept, so any other tensor on that memory is someone else's.
        self.logits: Any = _Alias.apply(logits)
        self.on_read, self.tracks_gradient = on_read, self.logits.requires_grad
        self.edge = torch.autograd.graph.get_gradient_edge(self.logits) if self.tracks_gradient else None
        self._originals = [weakref.ref(each) for each in (logits, logits._base) if each is not None]
        whole = torch.Size((logits.shape[:-1].numel(), logits.shape[-1]))
        rows = torch.arange(whole[0], device=logits.device).view(*logits.shape[:-1], 1)
        self.root = Value(rows, Memory(), logits.dtype, whole)
        self._is_inference = logits.is_inference()
        self._notes: list[_Note] = []
        self._scores = _Scores()

    @property
    def is_replayed(self) -> bool:
        return self.root.real is not None

    @property
    def is_held_elsewhere(self) -> bool:
        """Such a holder would see a division, and could change what a copy is made from."""
        is_untouched = not self._notes and not self._scores.softmaxes
        return is_untouched and not holders.is_sole_holder(self.logits)

    def note(self, result: Value, function: Callable[..., Any], arguments: Any) -> None:
        kept = tree_map_only(Tensor, Tensor.clone, arguments)
        self._notes.append(_Note(result, function, kept, torch.is_grad_enabled()))

    def share(self, value: Value, columns: Tensor | None, copy: bool) -> Share:
        """Bit for bit what `real_share` would make of the real tensor."""
        rows, (count, width) = value.rows[..., 0], value.whole
        by_row = None if columns is None else rows.new_full((count + 1,), -1).index_put_((rows,), columns)[:-1]
        softmax = self._softmax(value.memory.divisions, needs_labels=columns is not None)
        parts = zip(softmax.share(by_row), (0, width, 0, 0), strict=True)  # each with its value for a row of zeros
        share = Share(*(torch.cat([part, part.new_full((1,), blank)])[rows] for part, blank in parts))
        if not share.total.requires_grad:
            return share
        detour, scores = _Detour(self.edge), self._scores
        scores.detours.append(detour)

        def score_again(logits: Tensor, columns: Tensor | None) -> None:
            if not scores.has_backward_begun:
                detour.share = real_share(logits, columns, copy)

        self.note(value.copied(rows), score_again, (value, columns))
        return Share(share.top, *_Fork.apply(self.logits, detour, *share[1:]))

    def replay(self) -> None:
        if self.is_replayed:
            return
        with self._as_at_first():
            root = self._tensor_to_replay_on()
            made = {self.root: root}
            for result, function, arguments, with_gradient in self._notes:
                with torch.set_grad_enabled(with_gradient):
                    made[result] = function(*tree_map_only(Value, made.__getitem__, arguments))
        for value, tensor in made.items():
            value.real, value.rows = tensor, value.rows.to("meta")  # only its shape is needed from now on
        if self.edge is not None:
            _run_last([tensor for tensor in made.values() if tensor is not None], self.edge.node)
        self.logits, self._notes, self._scores = None, [], _Scores()

    def gradient_from(self, edge: Any, gradient: Tensor) -> Tensor:
        """Back through the replayed steps."""
        if self.edge is None:
            return gradient
        return torch.autograd.grad([edge], [self.edge], [gradient], retain_graph=True)[0]

    def _tensor_to_replay_on(self) -> Any:
        if self._scores.has_backward_begun:  # it still needs them as they are
            return self.logits.clone()
        held = [original for each in self._originals if (original := each()) is not None]
        if not held or not self.is_held_elsewhere:
            # A change in place drops a view's gradient hooks, so a view must stay one.
            return self.logits[...] if len(self._originals) > 1 else self.logits
        self.edge = None  # a change in place must now show in the holder's history too, so the alias is left out
        return held[0].as_strided(self.logits.shape, self.logits.stride(), self.logits.storage_offset())

    def _softmax(self, divisions: Any, needs_labels: bool) -> Softmax:
        for own, softmax in self._scores.softmaxes:
            if own is divisions and not (needs_labels and softmax.has_labels):
                return softmax
        with self._as_at_first():
            self._scores.softmaxes.append((divisions, Softmax(self.logits, divisions)))
        return self._scores.softmaxes[-1][1]

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        """In the modes that the model ran in, wherever the caller is."""
        with (
            torch.inference_mode(self._is_inference),
            torch.set_grad_enabled(self.tracks_gradient),
            holders.saving_plainly(),
        ):
            yield


def _run_last(replayed: list[Tensor], first: Any) -> None:
    """Backward runs the newest nodes first, and frees them. These are needed by older ones, so they are made old."""
    waiting = [each.grad_fn for tensor in replayed for each in (tensor, tensor._base) if each is not None]
    seen = {first, None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            node._set_sequence_nr(first._sequence_nr())
            waiting.extend(earlier for earlier, _ in node.next_functions)


class _Alias(torch.autograd.Function):
    """Not a view, so that changing it in place leaves its own node in the graph."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        return logits.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Fork(torch.autograd.Function):
    """After a replay, a score's gradient goes through the real tensor, where a hook may be waiting for it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, detour: _Detour, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.detour = detour
        ctx.set_materialize_grads(False)
        return tuple(part.clone() for part in parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        detour: _Detour = ctx.detour
        detour.is_passed = True
        if detour.share is None:
            return None, None, *gradients
        pairs = [pair for pair in zip(detour.share[1:], gradients, strict=True) if pair[1] is not None]
        parts, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            detour.share = None
        return torch.autograd.grad(parts, detour.edge, given, retain_graph=True)[0], None, None, None, None
