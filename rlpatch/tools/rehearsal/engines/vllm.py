"""Give vLLM the CPU platform, and keep its servers and the trainers' weight syncs on this machine."""

import os
import sys
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rlpatch.tools.rehearsal.cpu import cuda
from rlpatch.tools.rehearsal.shrink.sizes import SYNC_MEGABYTES

VARIABLES = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # it needs Triton
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_PLUGINS": "",  # those that are installed are for a GPU
}
# The fork server imports these, so that no engine has to.
LATER_IMPORTS = (
    *("vllm.v1.engine.async_llm", "vllm.v1.executor.multiproc_executor", "rlpatch.tools.rehearsal.engines.vllm_worker"),
    *("vllm.model_executor.models.llama", "vllm.model_executor.models.qwen3", "vllm.v1.attention.backends.cpu_attn"),
    *(f"verl.workers.rollout.vllm_rollout.{name}" for name in ("vllm_async_server", "vllm_rollout")),
    *(f"skyrl.backends.skyrl_train.inference_servers.{name}" for name in ("vllm_server_actor", "vllm_router")),
)


def _choose_platform(platforms: Any) -> None:
    platforms.resolve_current_platform_cls_qualname = cuda.returning(
        "rlpatch.tools.rehearsal.engines.vllm_platform.Platform"
    )


def _inspect_models_in_place(registry: Any) -> None:
    """Import a model's class here. vLLM starts a new Python for that, which would not have the CPU platform."""
    registry._run_in_subprocess = lambda work: work()


def _share_buffer_as_a_file(packed: Any) -> None:
    """Replace CUDA IPC, with which SkyRL hands each buffer of weights to the engine."""
    torch = sys.modules["torch"]

    def share(buffer: Any) -> tuple[None, tuple[object, ...]]:
        path = os.path.join(tempfile.gettempdir(), f"weights-{os.getpid()}")
        buffer.set_(rebuild(path, len(buffer)))
        return None, (path, len(buffer), *[None] * 5)  # vLLM writes its device into the seventh place

    def rebuild(path: str, size: int, *_: object) -> Any:
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)

    packed.reduce_tensor, packed.DEFAULT_PACKED_BUFFER_SIZE_BYTES = share, SYNC_MEGABYTES << 20
    torch.multiprocessing.reductions.rebuild_cuda_tensor = rebuild
    device = cuda.like(torch.cuda, get_device_properties=cuda.returning(SimpleNamespace(uuid="cpu")))
    streams = {
        "current_stream": cuda.Stream,
        "current_device_index": cuda.returning(0),
        "synchronize": cuda.returning(None),
    }
    packed.torch = cuda.like(torch, cuda=device, accelerator=cuda.like(torch.accelerator, **streams))


def _share_torch_view(engine: Any) -> None:
    engine.torch = sys.modules["vllm.distributed.weight_transfer.packed_tensor"].torch


def _allow_an_empty_response(utils: Any) -> None:
    """Let SkyRL's first token be the last. Forbidding that moves the engine's log-probs, and not the trainer's."""
    given = utils.get_vllm_sampling_params
    utils.get_vllm_sampling_params = lambda *args, **kwargs: given(*args, **kwargs) | {"min_tokens": 0}


def _keep_sockets_in_the_folder(transfer: Any) -> None:
    """Move verl's sockets out of /tmp, where a real job on this machine may have one of the same name."""

    def moving(init_socket: Callable[[Any], None]) -> Callable[[Any], None]:
        def move_then_init(end: Any) -> None:
            end.zmq_handle = f"ipc://{tempfile.gettempdir()}/{os.path.basename(end.zmq_handle)}"
            init_socket(end)

        return move_then_init

    for end_class in (transfer.BucketedWeightSender, transfer.BucketedWeightReceiver):
        end_class._init_socket = moving(end_class._init_socket)


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "vllm.platforms": _choose_platform,
    "vllm.model_executor.models.registry": _inspect_models_in_place,
    "vllm.distributed.weight_transfer.packed_tensor": _share_buffer_as_a_file,
    "vllm.distributed.weight_transfer.ipc_engine": _share_torch_view,
    "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer": _keep_sockets_in_the_folder,
    # verl then sends the weights through shared memory, as it does on an NPU.
    "verl.workers.rollout.vllm_rollout.vllm_rollout": lambda module: vars(module).update(
        is_support_ipc=cuda.returning(False)
    ),
    "skyrl.backends.skyrl_train.inference_servers.engine_utils": _allow_an_empty_response,
    # SkyRL would listen on every interface, with routes that unpickle what they are sent.
    "skyrl.backends.skyrl_train.inference_servers.common": lambda module: vars(module).update(
        default_bind_host=cuda.returning("127.0.0.1")
    ),
}
