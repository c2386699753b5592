"""A lazy tensor for a model's logits, on which the trainer's copies, casts and divisions cost nothing.

Those ops are only recorded. If the trainer then asks for log-probs or entropy, they come straight from the model's own
tensor. If anything else reads the lazy tensor, the recorded ops are replayed first, and from then on it is the tensor
that the trainer would have had. A replay costs memory, but changes no result and no collective.

`notes` says which ops can be recorded, `source` keeps and replays them, and `softmax` does the arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._dynamo.exc import RestartAnalysis
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves, tree_map_only

from rlpatch.ops import custom_functions, holders, notes
from rlpatch.ops.notes import Value
from rlpatch.ops.softmax import SoftmaxStats
from rlpatch.ops.source import Source, real_softmax_stats

if TYPE_CHECKING:
    from torch.autograd.function import FunctionCtx
    from torch.autograd.graph import GradientEdge

METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "element_size", "is_floating_point"),
    *("device", "is_cuda", "is_nested", "layout", "requires_grad"),
}
COMPILER = "torch.compile"
DEVICES = ("cpu", "cuda")  # elsewhere, as on an NPU, the trainer has an operation made for the device


class Deferred(Tensor):
    """A lazy tensor: it has a shape and a dtype but no storage, and is made from the model's logits on demand."""

    _source: Source
    _value: Value
    _gradient_edge: _GradientEdge

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Answer a question about metadata, or record the op, or else replay and run it on the real tensor."""
        name = getattr(function, "__name__", "a function")
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
        if name in METADATA and args and is_deferred(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        recorded = None if kwargs else _try_to_record(name, function, args)
        return _run_on_real(name, function, args, kwargs) if recorded is None else recorded

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op that bypassed `__torch_function__` on the real tensor, and remember where its gradient goes."""
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, Deferred):
                argument._gradient_edge.point_at(real(argument, str(function)))
        return _run_on_real(str(function), function, args, kwargs)

    @property
    def __tensor_flatten__(self) -> Any:
        """Turn into the real tensor, and make torch.compile start again.

        The compiler looks this attribute up on each argument. It can neither trace a lazy tensor nor be handed another
        object, so this object changes in place.
        """
        if CompileContext.try_get() is None or self._use_count() > 1:
            raise AttributeError("__tensor_flatten__")
        self._source.on_read(COMPILER)
        with torch.enable_grad():
            alias = real(self)[...]
        del self._source, self._value, self._gradient_edge
        torch._C._swap_tensor_impl(self, alias)
        self.__class__, alias.__class__ = Tensor, Deferred
        raise RestartAnalysis


class _GradientEdge:
    """Where the gradient of an op that bypassed `__torch_function__` must go.

    Autograd ties such an op to the lazy tensor, although it ran on the real one.
    """

    edge: GradientEdge | None = None
    is_ambiguous = False

    def point_at(self, tensor: Tensor) -> None:
        """Keep the real tensor's gradient edge. Two different edges make the gradient ambiguous."""
        if tensor.requires_grad:
            with torch.inference_mode(False), torch.enable_grad():
                edge = torch.autograd.graph.get_gradient_edge(tensor)
            self.is_ambiguous |= self.edge is not None and self.edge.node is not edge.node
            self.edge = edge


class _MakeLazy(torch.autograd.Function):
    """Creates a lazy tensor that has a place in the autograd graph."""

    @staticmethod
    def forward(ctx: FunctionCtx, logits: Tensor, source: Source, value: Value) -> Tensor:
        """Return a tensor with the value's shape and dtype, and no storage."""
        ctx.source, ctx.gradient_edge = source, _GradientEdge()
        lazy = Tensor._make_wrapper_subclass(Deferred, value.shape, dtype=value.dtype, device=logits.device)
        with torch._C.DisableTorchFunctionSubclass():
            torch._C._set_throw_on_mutable_data_ptr(lazy)  # C++ code must not follow a null pointer
        lazy._source, lazy._value, lazy._gradient_edge = source, value, ctx.gradient_edge
        return lazy

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Send the gradient back through the replayed ops, to the model's logits."""
        if ctx.gradient_edge.is_ambiguous or ctx.gradient_edge.edge is None:
            raise RuntimeError("rlpatch cannot follow this use of the logits in backward. Set logits=False.")
        return ctx.source.gradient_from(ctx.gradient_edge.edge, gradient), None, None


def suits(logits: Tensor, labels: Tensor | None = None) -> bool:
    """Return whether these logits, and labels if given, are of a kind that this module can handle.

    The answer is the same for a lazy tensor as for its real tensor, so it is the same on every rank.
    """
    if type(logits) not in (Tensor, Deferred) or logits.is_nested or logits.device.type not in DEVICES:
        return False
    fits = labels is None or (isinstance(labels, Tensor) and labels.shape == logits.shape[:-1])
    return bool(fits and logits.is_floating_point() and logits.dim() > 0)


def defer(logits: Tensor, on_read: Callable[[str], None]) -> Tensor:
    """Return a lazy tensor for the logits. `on_read` is called with the name of whatever forces a replay."""
    source = Source(logits, on_read)
    custom_functions.convert_arguments_while_alive(source, _for_custom_function)
    return _lazy_tensor(source, source.root)


def is_deferred(tensor: object) -> bool:
    """Return whether this is a lazy tensor whose recorded ops have not been replayed."""
    return isinstance(tensor, Deferred) and not tensor._source.is_replayed


def real(tensor: Tensor, reader: str | None = None) -> Tensor:
    """Return the real tensor behind a lazy one, replaying its ops if needed. Anything else is returned as it is.

    `reader` names the op that forces the replay, for `on_read`.
    """
    if not isinstance(tensor, Deferred):
        return tensor
    if reader and not tensor._source.is_replayed:
        tensor._source.on_read(reader)
    tensor._source.replay()
    return tensor._value.real


@torch.compiler.disable
def softmax_stats(logits: Tensor, columns: Tensor | None = None, copy: bool = False) -> SoftmaxStats:
    """Return the softmax statistics of a lazy or a real tensor, over this rank's shard of the vocabulary.

    `columns` are the labels' positions in the shard. With `copy`, the caller may change a real tensor before backward.
    """
    if not _can_stay_lazy(logits):
        return real_softmax_stats(real(logits), columns, copy)
    with torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad):
        return SoftmaxStats(*logits._source.softmax_stats(logits._value, columns, copy))


def padded(logits: Tensor, place: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `place(logits)`, lazily if possible.

    `place` must copy rows, each at most once, into a new tensor of zeros.
    """
    if not _can_stay_lazy(logits) or not _keeps_graph([logits]):
        return place(real(logits))
    value = logits._value.copied(place(logits._value.rows + 1) - 1)
    logits._source.record(value, place, (logits._value,))
    return _lazy_tensor(logits._source, value)


def check(device: torch.device) -> None:
    """Raise unless a lazy tensor gives torch's own gradient on this device, with and without a replay."""
    weights = torch.linspace(-2, 2, 12, device=device).view(1, 3, 4).requires_grad_()
    labels = torch.tensor([0, 3, 1], device=device)

    def gradient(logits: Tensor, log_probs: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.autograd.grad(log_probs(logits.float().squeeze(0).div_(0.5).clone()).sum(), weights)[0]

    def ours(logits: Tensor) -> Tensor:
        return softmax_stats(logits, labels).log_probs(labels, 4)

    with torch.enable_grad():
        expected = gradient(weights * 1, lambda x: -torch.nn.functional.cross_entropy(x, labels, reduction="none"))
        for log_probs in (ours, lambda x: ours(real(x))):
            actual = gradient(defer(weights * 1, lambda _: None), log_probs)
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def _lazy_tensor(source: Source, value: Value) -> Tensor:
    return _MakeLazy.apply(source.logits, source, value)


def _run_on_real(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Deferred, lambda lazy: real(lazy, name), (args, kwargs or {}))
    return function(*args, **kwargs)


def _for_custom_function(argument: Any, function: type) -> Any:
    return real(argument, function.__name__)


def _can_stay_lazy(logits: Tensor) -> bool:
    """Return whether this is a lazy tensor that needs no replay yet. If it needs one, replay it now."""
    if is_deferred(logits) and logits._source.is_held_elsewhere:
        real(logits, "keeping the head's own output")
    if is_deferred(logits) and holders.saves_through_hooks():  # a checkpoint's second run must save the same tensors
        real(logits, "checkpointing or offloading them")
    return is_deferred(logits)


def _keeps_graph(lazy_tensors: list[Deferred]) -> bool:
    """Return whether autograd would track an op on these tensors as it tracks the logits, which recording assumes."""
    is_tracked = torch.is_grad_enabled() and all(lazy.requires_grad for lazy in lazy_tensors)
    return is_tracked or not lazy_tensors[0]._source.tracks_gradient


def _try_to_record(name: str, function: Any, args: Any) -> Tensor | None:
    try:
        return _record(name, function, args)
    except Exception:  # the op then runs on the real tensor, and torch raises if the caller was at fault
        return None


def _record(name: str, function: Any, args: Any) -> Tensor | None:
    """Record the op and return its lazy result, or return None if the op must really run."""
    lazy_tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Deferred)]
    if not lazy_tensors or not all(map(_can_stay_lazy, lazy_tensors)):
        return None
    source, values = lazy_tensors[0]._source, tree_map_only(Deferred, lambda lazy: lazy._value, args)
    if _keeps_graph(lazy_tensors):
        value = notes.view(name, function, values) or notes.change(name, values)
    else:
        value = None if torch.is_grad_enabled() else notes.view(name, function, values)
    if value is None:
        return None
    source.record(value, function, values)
    return args[0] if value is values[0] else _lazy_tensor(source, value)
