"""Give verl a CPU device, fp32 Megatron models, and a rollout engine named "transformers"."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from rlpatch.tools.rehearsal.cpu import cuda
from rlpatch.tools.rehearsal.launch.plan import QUICK_ENGINE

ROLLOUT = QUICK_ENGINE


def _offer_cpu_device(device: Any) -> None:
    import torch

    if not hasattr(device, "get_platform"):  # before 0.9, verl falls back on the torch.cpu namespace
        vars(torch.cpu).update(cuda.device_functions())
        device.get_nccl_backend = lambda: "gloo"
        if not hasattr(device, "set_expandable_segments"):  # 0.5 cannot import its kernels without Triton
            sys.modules["verl.utils.kernel.kernels"] = ModuleType("kernels")
        return

    from verl.plugin.platform import set_platform
    from verl.plugin.platform.platform_cuda import PlatformCUDA

    class PlatformCPU(PlatformCUDA):
        device_name = "cpu"
        device_module = SimpleNamespace(**cuda.device_functions(), is_available=cuda.returning(True))
        communication_backend_name = cuda.returning("gloo")
        set_allocator_settings = cuda.returning(None)

    set_platform(PlatformCPU())
    device.is_device_available = cuda.returning(True)  # or Megatron's generators are never seeded


def _offer_engines_for_cpu(engine: Any) -> None:
    for backends in engine.EngineRegistry._engines.values():
        for by_device in backends.values():
            if isinstance(by_device, dict) and "cuda" in by_device:
                by_device.setdefault("cpu", by_device["cuda"])


def _allow_fp32(config: Any) -> None:
    """Let the config accept fp32, which verl's code handles and exact comparisons need."""
    validate = getattr(config.McoreEngineConfig, "__post_init__", lambda _: None)

    def validate_as_bf16(self: Any) -> None:
        dtype = getattr(self, "dtype", None)
        vars(self)["dtype"] = "bfloat16"
        validate(self)
        vars(self)["dtype"] = dtype

    config.McoreEngineConfig.__post_init__ = validate_as_bf16


def _pad_without_flash_attn(attention: Any) -> None:
    """Use the plain-torch padding helpers that verl has for NPUs."""

    def helpers() -> tuple[Any, ...]:
        name = "verl.utils.npu_flash_attn_utils"
        plain = importlib.import_module(name if importlib.util.find_spec(name) else "verl.utils.npu_utils")  # in 0.6
        return plain.index_first_axis, plain.pad_input, plain.rearrange, plain.unpad_input

    attention._get_attention_functions = helpers


def _attend_without_flash_attn(auto: Any) -> None:
    """Keep transformers from using FlashAttention. verl 0.5 has no setting for that."""
    from_pretrained = auto.AutoConfig.from_pretrained

    def with_plain_attention(*args: Any, **kwargs: Any) -> Any:
        return from_pretrained(*args, **kwargs | {"attn_implementation": None})  # sdpa, if the model has it

    auto.AutoConfig.from_pretrained = with_plain_attention


def _load_fsdp_on_cpu(fsdp: Any) -> None:
    """Give `load_fsdp_model_to_gpu` a numeric device id, since it builds a device string from it."""
    device_id = fsdp.get_device_id
    fsdp.get_device_id = lambda: 0 if sys._getframe(1).f_code.co_name == "load_fsdp_model_to_gpu" else device_id()


def _register_adapter(base: Any) -> None:
    for mode in ("async", "sync"):
        getattr(base, "_ROLLOUT_REGISTRY", {})[ROLLOUT, mode] = "rlpatch.tools.rehearsal.verl.rollout.Adapter"


def _register_checkpoint_engine(base: Any) -> None:
    """Send weights through Ray to rollout engines that have GPUs of their own, in place of NCCL."""

    @base.CheckpointEngineRegistry.register(ROLLOUT)
    class LocalCheckpointEngine(base.CheckpointEngine):
        __init__ = prepare = init_process_group = finalize = cuda.returning(None)
        build_topology = staticmethod(cuda.returning(({}, {})))

        async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
            from rlpatch.tools.rehearsal.verl.rollout import send_to_servers

            await send_to_servers(weights, global_steps)

        def receive_weights(self, **_: object) -> None:
            pass


def _fuse_head_without_triton(fused: Any) -> None:
    from rlpatch.tools.rehearsal.cpu.kernels.head import linear_cross_entropy

    fused.linear_cross_entropy = linear_cross_entropy


def _register_replica(replica: Any) -> None:
    def load() -> type:
        from rlpatch.tools.rehearsal.verl.rollout import Replica

        return Replica

    if hasattr(replica, "RolloutReplicaRegistry"):
        replica.RolloutReplicaRegistry.register(ROLLOUT, load)


def _allow_any_teacher_engine(config: Any) -> None:
    config.DistillationTeacherModelConfig._validate_topk_logprobs = cuda.returning(None)


def _copy_token_count(engines: Any) -> None:
    """Copy the token count, which verl sums in place. On a GPU, moving it to the device would have made the copy."""
    if count := getattr(engines.MegatronEngine, "_routed_num_tokens", None):
        engines.MegatronEngine._routed_num_tokens = lambda *args: count(*args).clone()


def _poll_often(buffers: Any) -> None:
    """Poll the replay buffer every 0.1 s. The default of two seconds would be most of a step here."""
    buffers.time = SimpleNamespace(**vars(buffers.time) | {"sleep": lambda _, sleep=buffers.time.sleep: sleep(0.1)})


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "verl.utils.device": _offer_cpu_device,
    "verl.checkpoint_engine.base": _register_checkpoint_engine,
    "verl.utils.kernel.linear_cross_entropy": _fuse_head_without_triton,
    "verl.utils.attention_utils": _pad_without_flash_attn,
    "verl.utils.fsdp_utils": _load_fsdp_on_cpu,
    "verl.trainer.ppo.v1.replay_buffer": _poll_often,
    "verl.workers.config.distillation": _allow_any_teacher_engine,
    "verl.workers.config.engine": _allow_fp32,
    "verl.workers.engine": _offer_engines_for_cpu,
    "verl.workers.engine.megatron.transformer_impl": _copy_token_count,
    "verl.workers.rollout.base": _register_adapter,
    "verl.workers.rollout.replica": _register_replica,
    "transformers.models.auto.configuration_auto": _attend_without_flash_attn,
}
