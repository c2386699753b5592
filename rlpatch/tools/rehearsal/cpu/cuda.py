"""Make calls meant for CUDA and NCCL land on the CPU and gloo. `torch.cuda.is_available()` is false."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rlpatch.tools.rehearsal.cpu import memory

AnyFunction = Callable[..., Any]


def returning(value: object) -> AnyFunction:
    """Return a function that ignores its arguments and returns `value`."""
    # A new function for each name: torch._dynamo rejects one object under two names.
    return lambda *_, **__: value


def like(module: Any, **changes: object) -> ModuleType:
    """Return a view of a module with some names changed, for code that alone should see them so."""
    view = ModuleType(module.__name__)
    vars(view).update(changes, __getattr__=functools.partial(getattr, module), __path__=[])
    return view


class Stream:
    """A CUDA stream or event that does nothing, since on a CPU all work has already finished."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __getattr__(self, name: str) -> AnyFunction:
        if name.startswith("__"):
            raise AttributeError(name)
        return returning(0.0 if name == "elapsed_time" else self)


def _from_torch(name: str) -> AnyFunction:
    """Return a function that looks up `torch.cuda.memory`'s at each call, since rlpatch may wrap that."""
    return lambda *_, **__: getattr(sys.modules["torch.cuda.memory"], name)()


def _current_device() -> Any:
    memory.count_in_this_thread()  # a trainer asks before it puts anything on the device
    return sys.modules["torch"].device("cpu")


def device_functions() -> dict[str, AnyFunction]:
    """Return CPU implementations of the `torch.cuda` functions that the trainers use."""
    import torch

    idle = ("synchronize", "set_device", "manual_seed_all", "ipc_collect")
    counters = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
    return {
        **{name: returning(None) for name in idle},
        **{name: _from_torch(name) for name in (*counters, "empty_cache", "reset_peak_memory_stats")},
        "current_device": _current_device,
        "device_count": returning(1),
        "get_device_name": returning("CPU"),
        "mem_get_info": lambda *_, **__: memory.free_and_total(),
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    }


def _adapt_torch(torch: Any) -> None:
    vars(torch.cuda).update(device_functions(), is_available=returning(False))
    torch.cuda.is_current_stream_capturing = returning(False)
    memory.replace_allocator(torch)
    vars(torch.cuda.nvtx).update(range_push=returning(None), range_pop=returning(None))
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.Tensor.pin_memory = lambda self, *_, **__: self.clone()
    torch.Tensor.record_stream = returning(None)
    move = torch.nn.Module.to
    # verl joins the device's name and its index, and here both read "cpu".
    torch.nn.Module.to = lambda self, *args, **kwargs: self if args == ("cpu:cpu",) else move(self, *args, **kwargs)
    _redirect_factories(torch)
    _answer_megatron_as_cuda(torch)
    _gather_any_shapes(torch)
    # Looked up at each call, so that it does not matter whether rlpatch was applied first.
    c10d = torch.distributed.distributed_c10d
    torch.distributed.init_process_group = lambda backend=None, *args, **kwargs: c10d.init_process_group(
        "gloo", *args, **kwargs
    )


def _redirect_factories(torch: Any) -> None:
    from torch.utils._device import _device_constructors

    # `with torch.device(...)` remembers the factories it first sees. They must be the true ones,
    # or transformers builds models with uninitialised buffers.
    _device_constructors()

    def on_cpu(factory: AnyFunction) -> AnyFunction:
        @functools.wraps(factory)
        def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return factory(*args, **kwargs)

        return make

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))


def _answer_megatron_as_cuda(torch: Any) -> None:
    """Give Megatron type names such as "torch.cuda.FloatTensor", which its optimizers insist on."""
    true_type = torch.Tensor.type

    def type_name(self: Any, *args: Any, **kwargs: Any) -> Any:
        answer = true_type(self, *args, **kwargs)
        from_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
        return answer.replace("torch.", "torch.cuda.") if from_megatron and isinstance(answer, str) else answer

    torch.Tensor.type = type_name


def _gather_any_shapes(torch: Any) -> None:
    """Let gloo gather tensors of different shapes, as NCCL does, by padding them."""
    gather = torch.distributed.ProcessGroup.allgather

    def gather_padded(group: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3 or not isinstance(args[1], list) or all(x.shape == args[1][0].shape for x in args[0][0]):
            return gather(group, *args, **kwargs)
        (outputs,), (local,), options = args
        padded = local.new_zeros((len(outputs) + 1, max(tensor.numel() for tensor in outputs)))
        padded[-1, : local.numel()] = local.detach().flatten()
        work = gather(group, [list(padded[:-1])], [padded[-1]], options)
        work.wait()
        for output, row in zip(outputs, padded, strict=False):
            output.detach().copy_(row[: output.numel()].view_as(output))
        return work

    torch.distributed.ProcessGroup.allgather = gather_padded


def _adapt_streams(_: object) -> None:
    """Replace CUDA's streams and events. This waits for torch._dynamo, which inspects the real classes as it loads."""
    streams = {name: returning(Stream()) for name in ("current_stream", "default_stream")}
    vars(sys.modules["torch.cuda"]).update(streams, Stream=Stream, Event=Stream, stream=contextlib.nullcontext)


def _let_fsdp_start_on_cpu(init: Any) -> None:
    init._check_module_states_for_sync_module_states = returning(None)


def _import_without_cuda(extension: Any) -> None:
    """Define two operators that a CUDA build of torchvision cannot load beside a CPU torch, yet refers to."""
    for name in () if extension._has_ops() else ("nms", "qnms"):
        sys.modules["torch"].library.define(
            f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou) -> Tensor"
        )


def _show_one_device(module: Any) -> None:
    """Make every device the CPU. The module joins "cuda" to the current device, which here is no number."""
    module.torch = like(module.torch, device=returning(module.torch.device("cpu")))


def _mesh_on_cpu(module: Any) -> None:
    from_group = module.DeviceMesh.from_group
    module.DeviceMesh.from_group = lambda group, device_type, *args, **kwargs: from_group(group, "cpu", *args, **kwargs)


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "megatron.core.models.common.embeddings.rotary_pos_embedding": _show_one_device,
    "megatron.core.distributed.fsdp.mcore_fsdp_adapter": _show_one_device,
    "megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp": _show_one_device,
    "torch.distributed.device_mesh": _mesh_on_cpu,
    "torch": _adapt_torch,
    "torchvision.extension": _import_without_cuda,
    "torch._dynamo": _adapt_streams,
    "torch.distributed.fsdp._init_utils": _let_fsdp_start_on_cpu,
}
