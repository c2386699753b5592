"""A stand-in for a model's logits, on which the trainer's copies, casts and divisions cost nothing.

Those steps are only noted. If the trainer then asks for log-probs or entropy, they come straight from the
model's own tensor. If anything else reads the stand-in, the notes are replayed first, and from then on it
is the tensor that the trainer would have had.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rlpatch.ops.softmax import Softmax

METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "element_size", "is_floating_point"),
    *("device", "is_cuda", "is_nested", "layout", "requires_grad"),
}
VIEWS = ("squeeze", "unsqueeze", "__getitem__")
DIVISIONS_IN_PLACE, DIVISIONS = ("div_", "__itruediv__", "__idiv__"), ("div", "__truediv__", "__div__")


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    temperature: Tensor | None = None  # for each of the model's rows, and one for blanks; replaced, never changed


@dataclass
class _Value:
    rows: Tensor  # [..., 1]: which of the model's rows each row is, or -1 for a row of zeros
    memory: _Memory
    dtype: torch.dtype
    real: Tensor | None = None


class _Source:
    def __init__(self, logits: Tensor, group: Any, on_read: Callable[[str], None]) -> None:
        self.logits, self.group, self.on_read = logits, group, on_read
        self.count, self.width, self.tracks_gradient = logits.shape[:-1].numel(), logits.shape[-1], logits.requires_grad
        self.edge = torch.autograd.graph.get_gradient_edge(logits) if logits.requires_grad else None
        rows = torch.arange(self.count, device=logits.device).view(*logits.shape[:-1], 1)
        self.notes: list[tuple[_Value, Any, Any]] = [(_Value(rows, _Memory(), logits.dtype), None, None)]
        self._softmax: Softmax | None = None
        self._temperature: Tensor | None = None

    def softmax(self, temperature: Tensor | None) -> Softmax | None:
        if self._softmax is None and self.notes:
            # While a stand-in exists, someone may yet read it.
            alive = weakref.ref(self)
            with torch.set_grad_enabled(self.tracks_gradient):
                each = None if temperature is None else temperature[:-1]
                self._softmax = Softmax(self.logits, each, self.group, lambda: alive() is None)
            self._temperature = temperature
        return self._softmax if temperature is self._temperature else None

    def replay(self) -> None:
        (first, _, _), *notes = self.notes
        with torch.set_grad_enabled(self.tracks_gradient):
            first.real = self.logits.clone() if self._softmax and self.tracks_gradient else self.logits
            for value, function, arguments in notes:
                value.real = function(*tree_map_only(_Value, lambda each: each.real, arguments))
        self.notes, self.logits, self._softmax = [], None, None


class Deferred(Tensor):
    source: _Source
    value: _Value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        noted = None if kwargs else _note(name, function, args)
        if noted is not None:
            return noted
        args, kwargs = tree_map_only(Deferred, lambda each: real(each, name), (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Deferred, lambda each: real(each, str(function)), (args, kwargs or {}))
        return function(*args, **kwargs)


class _StandIn(torch.autograd.Function):
    """Someone's own autograd function takes a stand-in without our seeing it, so the gradient needs a way back."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, source: _Source, value: _Value) -> Tensor:
        ctx.source, ctx.value = source, value
        shape = (*value.rows.shape[:-1], source.width)
        stand_in = Tensor._make_wrapper_subclass(Deferred, shape, dtype=value.dtype, device=logits.device)
        stand_in.source, stand_in.value = source, value
        return stand_in

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.source.notes:
            ctx.source.replay()
        return torch.autograd.grad(ctx.value.real, ctx.source.edge, gradient, retain_graph=True)[0], None, None


def defer(logits: Tensor, group: Any, on_read: Callable[[str], None]) -> Tensor:
    """The caller must keep no other reference. `on_read` hears the name of whatever forces the replay."""
    source = _Source(logits, group, on_read)
    return _StandIn.apply(logits, source, source.notes[0][0])


def is_deferred(tensor: object) -> bool:
    return isinstance(tensor, Deferred) and bool(tensor.source.notes)


def real(tensor: Any, reader: str | None = None) -> Any:
    """The tensor that a stand-in stands for. Anything else is returned as it is."""
    if not isinstance(tensor, Deferred):
        return tensor
    if tensor.source.notes:
        tensor.source.replay()
        if reader:
            tensor.source.on_read(reader)
    return tensor.value.real


def entropy(logits: Any) -> Tensor | None:
    """None if the caller must compute it from `real(logits)`."""
    softmax = logits.source.softmax(logits.value.memory.temperature) if is_deferred(logits) else None
    return softmax and _at(logits.value.rows[..., 0], softmax.entropy, softmax.vocabulary.log())


def log_probs(logits: Any, labels: Tensor) -> Tensor | None:
    """None if the caller must compute them from `real(logits)`."""
    if not is_deferred(logits) or labels.shape != logits.shape[:-1]:
        return None
    softmax, rows = logits.source.softmax(logits.value.memory.temperature), logits.value.rows[..., 0]
    if softmax is None or softmax.has_labels:
        return None
    by_row = rows.new_full((logits.source.count + 1,), -1).index_put_((rows,), labels.long())
    return _at(rows, softmax.log_probs(by_row[:-1]), -softmax.vocabulary.log())


def padded(logits: Any, place: Callable[[Tensor], Tensor]) -> Tensor:
    """`place(logits)`, for a function that copies rows, each at most once, into a new tensor of zeros."""
    if not is_deferred(logits) or logits.source.tracks_gradient != torch.is_grad_enabled():
        return place(real(logits))
    value = _Value(place(logits.value.rows + 1) - 1, _Memory(logits.value.memory.temperature), logits.dtype)
    logits.source.notes.append((value, place, (logits.value,)))
    return _StandIn.apply(logits.source.logits, logits.source, value)


def _at(rows: Tensor, values: Tensor, blank: Tensor) -> Tensor:
    return torch.cat([values, blank.to(values.dtype).view(1)])[rows]


def check(device: torch.device) -> None:
    """Raises unless the stand-in works with this torch."""
    weights = torch.linspace(-2, 2, 12, device=device).view(1, 3, 4).requires_grad_()
    labels = torch.tensor([0, 3, 1], device=device)

    def gradient(logits: Tensor, score: Callable[[Tensor], Any]) -> Tensor:
        return torch.autograd.grad(score(logits.float().squeeze(0).div_(0.5).clone()).sum(), weights)[0]

    with torch.enable_grad():
        got = gradient(defer(weights * 1, None, lambda _: None), lambda x: log_probs(x, labels))
        expected = gradient(weights * 1, lambda x: -torch.nn.functional.cross_entropy(x, labels, reduction="none"))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5)


def _note(name: str, function: Any, args: Any) -> Tensor | None:
    stand_ins = [each for each in tree_leaves(args) if isinstance(each, Deferred)]
    if not stand_ins or not is_deferred(stand_ins[0]):
        return None
    source = stand_ins[0].source
    if source.tracks_gradient and not torch.is_grad_enabled():
        value = _view(name, function, args)  # a copy or a division here would cut the graph, which a note cannot say
    else:
        value = _view(name, function, args) or _copy(name, args) or _division(name, args) or _join(name, args)
    if value is None:
        return None
    kept = tree_map_only(Tensor, lambda each: each.value if isinstance(each, Deferred) else each.clone(), args)
    source.notes.append((value, function, kept))
    return args[0] if name in DIVISIONS_IN_PLACE else _StandIn.apply(source.logits, source, value)


def _view(name: str, function: Any, args: Any) -> _Value | None:
    logits, *rest = args
    if name not in VIEWS or not all(isinstance(each, int | slice | type(...)) for each in tree_leaves(rest)):
        return None
    try:
        rows, shape = (
            function(logits.value.rows, *rest),
            function(torch.empty(logits.shape, device="meta"), *rest).shape,
        )
    except IndexError:
        return None
    whole_rows = rows.shape == (*shape[:-1], 1) and shape[-1:] == (logits.source.width,)
    return _Value(rows, logits.value.memory, logits.dtype) if whole_rows else None


def _copy(name: str, args: Any) -> _Value | None:
    if name not in ("clone", "float") or len(args) > 1 or args[0].dtype == torch.float64:
        return None
    value = args[0].value
    if name == "float" and value.dtype == torch.float32:
        return _Value(value.rows, value.memory, value.dtype)
    return _Value(value.rows, _Memory(value.memory.temperature), value.dtype if name == "clone" else torch.float32)


def _division(name: str, args: Any) -> _Value | None:
    if name not in (*DIVISIONS, *DIVISIONS_IN_PLACE) or len(args) != 2 or not isinstance(args[0], Deferred):
        return None
    (logits, divisor), value = args, args[0].value
    if type(divisor) is Tensor:
        fits = zip(reversed(divisor.shape), reversed(value.rows.shape), strict=False)
        if divisor.dim() > logits.dim() or any(size not in (1, wanted) for size, wanted in fits):
            return None
        if divisor.requires_grad or torch.promote_types(divisor.dtype, value.dtype) != value.dtype:
            return None
    elif not isinstance(divisor, int | float) or divisor <= 0:
        return None
    memory = value.memory if name in DIVISIONS_IN_PLACE else _Memory(value.memory.temperature)
    if isinstance(divisor, Tensor) or divisor != 1:
        old = memory.temperature
        new = value.rows.new_ones(logits.source.count + 1, dtype=torch.float64) if old is None else old.clone()
        new[value.rows] *= divisor
        memory.temperature = new
    return value if name in DIVISIONS_IN_PLACE else _Value(value.rows, memory, value.dtype)


def _join(name: str, args: Any) -> _Value | None:
    """Only sequences that are cut from different rows of one batch, so that no row comes twice."""
    if name != "cat" or len(args) > 1 or not all(isinstance(each, Deferred) and each.dim() > 1 for each in args[0]):
        return None
    first, rows = args[0][0].value, torch.cat([each.value.rows for each in args[0]])
    if any(each.value.memory is not first.memory for each in args[0]) or not (rows.flatten().diff() > 0).all():
        return None
    return _Value(rows, _Memory(first.memory.temperature), first.dtype)
