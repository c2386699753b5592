"""A stand-in for a model's logits, on which the trainer's copies, casts and divisions cost nothing.

Those steps are only noted. If the trainer then asks for log-probs or entropy, they come straight from the
model's own tensor. If anything else reads the stand-in, the notes are replayed first, and from then on it
is the tensor that the trainer would have had. That changes no score and no collective: it only costs memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import RestartAnalysis
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves, tree_map_only

from rlpatch.ops import custom_functions, holders, notes
from rlpatch.ops.notes import Value
from rlpatch.ops.softmax import Share
from rlpatch.ops.source import Source, real_share

METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "element_size", "is_floating_point"),
    *("device", "is_cuda", "is_nested", "layout", "requires_grad"),
}
COMPILER = "torch.compile"
DEVICES = ("cpu", "cuda")  # elsewhere, as on an NPU, the trainer has an operation made for the device


class Deferred(Tensor):
    _source: Source
    _value: Value
    _way_back: _WayBack

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "a function")
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
        if name in METADATA and args and is_deferred(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        noted = None if kwargs else _try_to_note(name, function, args)
        return _run(name, function, args, kwargs) if noted is None else noted

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, Deferred):
                each._way_back.lead_to(real(each, str(function)))
        return _run(str(function), function, args, kwargs)

    @property
    def __tensor_flatten__(self) -> Any:
        """torch.compile asks for this as it meets an argument. It cannot trace a stand-in, nor be handed another
        object, so this one turns into the real tensor, and the compiler starts again."""
        if CompileContext.try_get() is None or self._use_count() > 1:
            raise AttributeError("__tensor_flatten__")
        self._source.on_read(COMPILER)
        with torch.enable_grad():
            alias = real(self)[...]
        del self._source, self._value, self._way_back
        torch._C._swap_tensor_impl(self, alias)
        self.__class__, alias.__class__ = Tensor, Deferred
        raise RestartAnalysis


class _WayBack:
    """For the gradient of an operation that skips `__torch_function__`, which autograd ties to the stand-in itself."""

    edge: Any = None
    is_ambiguous = False

    def lead_to(self, tensor: Tensor) -> None:
        if tensor.requires_grad:
            with torch.inference_mode(False), torch.enable_grad():
                edge = torch.autograd.graph.get_gradient_edge(tensor)
            self.is_ambiguous |= self.edge is not None and self.edge.node is not edge.node
            self.edge = edge


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, source: Source, value: Value) -> Tensor:
        ctx.source, ctx.way_back = source, _WayBack()
        stand_in = Tensor._make_wrapper_subclass(Deferred, value.shape, dtype=value.dtype, device=logits.device)
        with torch._C.DisableTorchFunctionSubclass():
            torch._C._set_throw_on_mutable_data_ptr(stand_in)  # C++ code must not follow a null pointer
        stand_in._source, stand_in._value, stand_in._way_back = source, value, ctx.way_back
        return stand_in

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.way_back.is_ambiguous or ctx.way_back.edge is None:
            raise RuntimeError("rlpatch cannot follow this use of the logits in backward. Set logits=False.")
        return ctx.source.gradient_from(ctx.way_back.edge, gradient), None, None


def suits(logits: Any, labels: Any = None) -> bool:
    """The answer is the same for a stand-in as for its real tensor, so it is the same on every rank."""
    if type(logits) not in (Tensor, Deferred) or logits.is_nested or logits.device.type not in DEVICES:
        return False
    fits = labels is None or (isinstance(labels, Tensor) and labels.shape == logits.shape[:-1])
    return bool(fits and logits.is_floating_point() and logits.dim() > 0)


def defer(logits: Tensor, on_read: Callable[[str], None]) -> Tensor:
    """`on_read` hears the name of whatever forces the replay."""
    source = Source(logits, on_read)
    custom_functions.convert_arguments_while_alive(source, _for_custom_function)
    return _stand_in(source, source.root)


def is_deferred(tensor: object) -> bool:
    return isinstance(tensor, Deferred) and not tensor._source.is_replayed


def real(tensor: Any, reader: str | None = None) -> Any:
    """The tensor that a stand-in stands for. Anything else is returned as it is."""
    if not isinstance(tensor, Deferred):
        return tensor
    if reader and not tensor._source.is_replayed:
        tensor._source.on_read(reader)
    tensor._source.replay()
    return tensor._value.real


@torch.compiler.disable
def share(logits: Any, columns: Tensor | None = None, copy: bool = False) -> Share:
    """Of a stand-in or a real tensor. With `copy`, a real one may be changed before backward."""
    if not _can_wait(logits):
        return real_share(real(logits), columns, copy)
    with torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad):
        return Share(*logits._source.share(logits._value, columns, copy))


def padded(logits: Any, place: Callable[[Tensor], Tensor]) -> Tensor:
    """`place(logits)`, for a function that copies rows, each at most once, into a new tensor of zeros."""
    if not _can_wait(logits) or not _keeps_graph([logits]):
        return place(real(logits))
    value = logits._value.copied(place(logits._value.rows + 1) - 1)
    logits._source.note(value, place, (logits._value,))
    return _stand_in(logits._source, value)


def check(device: torch.device) -> None:
    """Raises unless the stand-in works with this torch."""
    weights = torch.linspace(-2, 2, 12, device=device).view(1, 3, 4).requires_grad_()
    labels = torch.tensor([0, 3, 1], device=device)

    def gradient(logits: Tensor, score: Callable[[Tensor], Any]) -> Tensor:
        return torch.autograd.grad(score(logits.float().squeeze(0).div_(0.5).clone()).sum(), weights)[0]

    def ours(logits: Tensor) -> Tensor:
        return share(logits, labels).log_probs(labels, 4)

    with torch.enable_grad():
        expected = gradient(weights * 1, lambda x: -torch.nn.functional.cross_entropy(x, labels, reduction="none"))
        for score in (ours, lambda x: ours(real(x))):
            got = gradient(defer(weights * 1, lambda _: None), score)
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-5)


def _stand_in(source: Source, value: Value) -> Tensor:
    return _StandIn.apply(source.logits, source, value)


def _run(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Deferred, lambda each: real(each, name), (args, kwargs or {}))
    return function(*args, **kwargs)


def _for_custom_function(argument: Any, function: type) -> Any:
    return real(argument, function.__name__)


def _can_wait(logits: Any) -> bool:
    """Whether it is a stand-in that need not be replayed yet."""
    if is_deferred(logits) and logits._source.is_held_elsewhere:
        real(logits, "keeping the head's own output")
    if is_deferred(logits) and holders.saves_through_hooks():  # a checkpoint's second run must save the same tensors
        real(logits, "checkpointing or offloading them")
    return is_deferred(logits)


def _keeps_graph(stand_ins: list[Any]) -> bool:
    """A note cannot say that a step was hidden from autograd."""
    is_tracked = torch.is_grad_enabled() and all(each.requires_grad for each in stand_ins)
    return is_tracked or not stand_ins[0]._source.tracks_gradient


def _try_to_note(name: str, function: Any, args: Any) -> Tensor | None:
    try:
        return _note(name, function, args)
    except Exception:  # then it is really done, and if the fault was the caller's, torch says so
        return None


def _note(name: str, function: Any, args: Any) -> Tensor | None:
    stand_ins = [each for each in tree_leaves(args) if isinstance(each, Deferred)]
    if not stand_ins or not all(map(_can_wait, stand_ins)):
        return None
    source, values = stand_ins[0]._source, tree_map_only(Deferred, lambda each: each._value, args)
    if _keeps_graph(stand_ins):
        value = notes.view(name, function, values) or notes.change(name, values)
    else:
        value = None if torch.is_grad_enabled() else notes.view(name, function, values)
    if value is None:
        return None
    source.note(value, function, values)
    return args[0] if value is values[0] else _stand_in(source, value)
