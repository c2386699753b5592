"""Make the trainers' offloading move tensors, although the device and the host are both the CPU here.

Inside a trainer's own offload or load function, a move that torch would skip makes a real copy, as it does on a
GPU. The rehearsed device does not count the copies on the host.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rlpatch.core.bindings import swapped
from rlpatch.tools.rehearsal.cpu import memory

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

AnyFunction = Callable[..., Any]
_MOVER = re.compile(r"(offload|load)_(megatron|fsdp)_(model_to_.pu|grads_to_.pu|optimizer)")
_on_host: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # storages, by id
# Equal to the "cpu" by which verl names the host, but not the same object.
_VERL_DEVICE = "".join(["c", "p", "u"])


def _storage(tensor: "Tensor") -> "UntypedStorage":
    return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def _is_on_host(tensor: "Tensor") -> bool:
    return id(_storage(tensor)) in _on_host


@contextlib.contextmanager
def _moving(to_host: bool) -> Iterator[None]:
    """Make each `.to()` or `.cpu()` in the block copy a tensor that is not yet on the side that it is sent to."""
    import torch

    class Moves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            skipped = getattr(function, "__name__", "") in ("to", "cpu") and result is args[0]
            if skipped and _is_on_host(result) != to_host:
                result = result.clone()
                if to_host:
                    _on_host[id(_storage(result))] = _storage(result)
            return result

    with Moves(), memory.on_host() if to_host else contextlib.nullcontext():
        yield


def _adapt_movers(module: Any) -> None:
    for name, function in list(vars(module).items()):
        if match := _MOVER.fullmatch(name):
            setattr(module, name, _moving(to_host=match[1] == "offload")(function))


def _name_verls_device(device: Any) -> None:
    if device.get_device_name() == "cpu":
        device.get_device_name = lambda: _VERL_DEVICE


def _tell_host_from_device(class_name: str, module: Any) -> None:
    """Let an engine tell an offload from a load. It compares the target with its device's name, and both are "cpu"."""
    engine = getattr(module, class_name)
    move = engine.to

    @functools.wraps(move)
    def to(self: Any, device: str, *args: Any, **kwargs: Any) -> Any:
        if device != "cpu" or device is _VERL_DEVICE:
            return move(self, device, *args, **kwargs)
        with swapped(module, "get_device_name", lambda: "cuda"):
            return move(self, device, *args, **kwargs)

    engine.to = to


def _keep_samples_on_host(pipeline: Any) -> None:
    """Count the copies that repacking makes as host memory, where a batch stays until its micro-batches begin."""
    pipeline._plan_and_exchange = memory.on_host()(pipeline._plan_and_exchange)


def _move_micro_batches_as_stock_does(trials: Any) -> None:
    """Leave `verify`'s copy uncounted. On a GPU it replaces the forward step's own move, which here copies nothing."""
    trials.Trials._to_device = memory.on_host()(trials.Trials._to_device)


def _keep_random_state_on_host(saved_state: Any) -> None:
    """Count saved random states as host memory, as even a GPU generator's state is."""
    save = memory.on_host()(saved_state._save_random_state)
    saved_state._save_random_state = lambda: memory.on_host()(save())


def _move_master_weights(master_weights: Any) -> None:
    """Let the backport tell which side a tensor is on, and make its moves copy."""
    move = master_weights.moved_beside
    master_weights.are_apart = lambda tensor, other: _is_on_host(tensor) != _is_on_host(other)
    master_weights.moved_beside = lambda tensor, other: _moving(to_host=_is_on_host(other))(move)(tensor, other)


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "rlpatch.batching.pipeline": _keep_samples_on_host,
    "rlpatch.patches.backports.master_weights": _move_master_weights,
    "rlpatch.patches.verify.trials": _move_micro_batches_as_stock_does,
    "rlpatch.trainers.megatron.saved_state": _keep_random_state_on_host,
    "verl.utils.device": _name_verls_device,
    "verl.utils.megatron_utils": _adapt_movers,
    "verl.utils.fsdp_utils": _adapt_movers,
    "verl.workers.engine.megatron.transformer_impl": functools.partial(_tell_host_from_device, "MegatronEngine"),
    "verl.workers.engine.fsdp.transformer_impl": functools.partial(_tell_host_from_device, "FSDPEngine"),
    "skyrl.backends.skyrl_train.distributed.megatron.megatron_utils": _adapt_movers,
}
