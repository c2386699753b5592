"""Adapt megatron-core, mbridge and Megatron-Bridge to the CPU."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from rlpatch.core.bindings import swapped
from rlpatch.tools.rehearsal import journal

# Settings that choose a GPU kernel, with the value that chooses plain torch.
PLAIN_KERNELS: dict[str, object] = {
    **dict.fromkeys(("apply_rope_fusion", "fused_single_qkv_rope", "masked_softmax_fusion"), False),
    **dict.fromkeys(("cross_entropy_loss_fusion", "persist_layer_norm"), False),
    **dict.fromkeys(("moe_permute_fusion", "moe_router_fusion", "moe_enable_deepep", "use_te_rng_tracker"), False),
    **dict.fromkeys(("fp8_param", "use_transformer_engine_op_fuser", "use_te_activation_func"), False),
    **dict.fromkeys(("fp8", "fp4"), None),
}


def _choose_plain_kernels(module: Any) -> None:
    """Replace each choice of a GPU kernel as it is assigned, since the bridges also set them on a finished config."""

    def set_plain(config: object, name: str, value: object) -> None:
        is_deepep = name == "moe_token_dispatcher_type" and value == "flex"
        plain = "alltoall" if is_deepep else PLAIN_KERNELS.get(name, value)
        if value is not plain and value:
            journal.changed(f"megatron.{name}", value, plain)
        object.__setattr__(config, name, plain)

    module.ModelParallelConfig.__setattr__ = set_plain


def _scale_before_reducing(buffers: Any) -> None:
    """Scale Megatron-FSDP's gradients before the reduction. It would have NCCL do so, which gloo cannot."""
    prepare = buffers.gradient_reduce_preprocessing

    def unfused(gradients: Any, scale: float | None, settings: Any) -> Any:
        settings.gradient_reduce_div_fusion = False
        return prepare(gradients, scale, settings)

    buffers.gradient_reduce_preprocessing = unfused


def _split_by_lists(dispatcher: Any) -> None:
    """Pass the all-to-all's sizes as lists. Megatron converts them only as it moves them off a GPU."""
    all_to_all = dispatcher.all_to_all

    def with_lists(group: Any, tokens: Any, *sizes: Any, **options: Any) -> Any:
        return all_to_all(group, tokens, *(split if split is None else split.tolist() for split in sizes), **options)

    dispatcher.all_to_all = with_lists


def _offload_optimizer_state(hybrid: Any) -> None:
    """Make `is_cuda` true for parameters and false for their host copies, while the hybrid optimizer sorts them."""
    import torch

    sort = hybrid.HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def sort_as_on_a_gpu(*args: Any) -> Any:
        with swapped(torch.Tensor, "is_cuda", property(lambda _: not sys._getframe(1).f_locals.get("cpu_copy"))):
            return sort(*args)

    hybrid.HybridDeviceOptimizer._get_sub_optimizer_param_groups = sort_as_on_a_gpu
    hybrid.HybridDeviceOptimizer._move_new_state_to_right_device = lambda _: None


def _scan_without_triton(mixer: Any) -> None:
    from rlpatch.tools.rehearsal.cpu.kernels import mamba

    saving = {"sharded_state_dict": mixer.ExtendedRMSNorm.sharded_state_dict}
    mixer.ExtendedRMSNorm = type("ExtendedRMSNorm", (mamba.RMSNorm,), saving)
    mixer.mamba_split_conv1d_scan_combined = mamba.mamba_split_conv1d_scan_combined
    mixer._check_mamba_sequence_packing_support = lambda **_: (True, None)


def _track_cpu_generator(random: Any) -> None:
    import torch

    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # it warns whenever the CPU generator moves


def _detach_fp32_shards(optimizer: Any) -> None:
    """Detach the optimizer's fp32 shards. They are views that autograd tracks, which loading and offload refuse."""
    build = optimizer.DistributedOptimizer._build_model_and_main_param_groups

    def build_then_detach(_: object, buffers: Any, places: Any, groups: Any, *args: Any, **kwargs: Any) -> Any:
        built = build(buffers, places, groups, *args, **kwargs)
        leaves = {id(shard): shard.detach() for shards in built[3] for shard in shards}
        for shards in (*(group["orig_group"]["params"] for group in groups), *built[3]):
            for index, shard in enumerate(shards):
                if id(shard) in leaves:
                    shards[index] = leaves[id(shard)]
                    vars(shards[index]).update(vars(shard))
        return built

    optimizer.DistributedOptimizer._build_model_and_main_param_groups = classmethod(build_then_detach)


def _fork_for_each_save(core: Any) -> None:
    """Write each save from a fork. The lasting writer copies only GPU tensors, so here it would see later steps."""
    core.AsyncCallsQueue._get_async_caller = lambda _: core.TemporalAsyncCaller()


def _restore_numpy_product(_: object) -> None:
    import numpy

    vars(numpy).setdefault("product", numpy.prod)  # megatron-core 0.14 predates numpy 2


def _restore_model_type(util: Any) -> None:
    kinds = getattr(util, "ModelType", None)
    if kinds and not hasattr(kinds, "encoder_and_decoder"):  # mbridge's releases still compare with it
        kinds.encoder_and_decoder = object()


def _add_packed_group(packed: Any) -> None:
    if not hasattr(packed.PackedSeqParams, "cp_group"):  # mbridge's Qwen3-VL reads it, and megatron-core 0.14 has none
        packed.PackedSeqParams.cp_group = None


def _add_lora_helpers(utils: Any) -> None:
    """Add two functions that SkyRL 0.4 imports from an unreleased Megatron-Bridge. They matter only with LoRA."""
    from megatron.core import distributed

    vars(utils).setdefault("enable_expert_parallel_grad_sync_in_finalize", lambda model: 0)
    vars(utils).setdefault(
        "finalize_model_grads_with_expert_adapter_sync",
        lambda *args, **kwargs: distributed.finalize_model_grads(*args, **kwargs),
    )


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer": _scale_before_reducing,
    "megatron.core.model_parallel_config": _choose_plain_kernels,
    "megatron.core.transformer.moe.token_dispatcher": _split_by_lists,
    "megatron.core.optimizer.cpu_offloading.hybrid_optimizer": _offload_optimizer_state,
    "megatron.core.ssm.mamba_mixer": _scan_without_triton,
    "megatron.core.tensor_parallel.random": _track_cpu_generator,
    "megatron.core.optimizer.distrib_optimizer": _detach_fp32_shards,
    "megatron.core.dist_checkpointing.validation": _restore_numpy_product,
    "megatron.core.packed_seq_params": _add_packed_group,
    "nvidia_resiliency_ext.checkpointing.async_ckpt.core": _fork_for_each_save,
    "mbridge.core.util": _restore_model_type,
    # Its own reader undoes FP8, with Triton and only into bf16.
    "mbridge.models.deepseek_v3": lambda module: setattr(
        module.DeepseekV3Bridge, "_get_safetensor_io", module.LLMBridge._get_safetensor_io
    ),
    "megatron.bridge.peft.utils": _add_lora_helpers,
}
