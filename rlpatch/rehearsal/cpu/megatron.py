"""megatron-core and the two bridges that build its models from Hugging Face's."""

import logging
from collections.abc import Callable
from typing import Any


def fused_block(config: Any, use_transformer_engine: object = None, vp_stage: int | None = None) -> Any:
    """mbridge looks for `vp_stage` in the signature."""
    from rlpatch.rehearsal.cpu import layers

    return layers.fused_block(config, vp_stage)


def plain_layer(config: Any) -> Any:
    from rlpatch.rehearsal.cpu import layers

    return layers.plain_layer(config)


def _track_cpu_generator(random: Any) -> None:
    import torch

    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # it warns whenever the CPU generator moves


def _load_checkpoints(optimizer: Any) -> None:
    import torch

    load = optimizer.DistributedOptimizer._set_main_param_and_optimizer_states

    # In fp32 the optimizer's copy is a view of the parameter. And torch's Adam, unlike the fused one,
    # keeps a step count for each parameter, which not every checkpoint format has.
    def load_what_is_there(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        with torch.no_grad():
            load(self, parameter, self._get_main_param_and_optimizer_states(parameter) | tensors)

    optimizer.DistributedOptimizer._set_main_param_and_optimizer_states = load_what_is_there
    state_dict = optimizer.DistributedOptimizer.state_dict

    # A resumed job asks for the state's layout before any step has made torch's Adam create it.
    def with_adam_state(self: Any) -> Any:
        for parameter in (each for group in self.optimizer.param_groups for each in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state.setdefault(parameter, {"step": torch.tensor(0.0), **moments})
        return state_dict(self)

    optimizer.DistributedOptimizer.state_dict = with_adam_state


def _restore_numpy_product(_: object) -> None:
    import numpy

    vars(numpy).setdefault("product", numpy.prod)  # megatron-core 0.14 predates numpy 2


def _restore_model_type(util: Any) -> None:
    if not hasattr(util.ModelType, "encoder_and_decoder"):  # mbridge still compares with it
        util.ModelType.encoder_and_decoder = object()


def _add_lora_helpers(utils: Any) -> None:
    """SkyRL 0.4 imports these from an unreleased Megatron-Bridge. Without LoRA they add nothing."""
    from megatron.core import distributed

    vars(utils).setdefault("enable_expert_parallel_grad_sync_in_finalize", lambda model: 0)
    vars(utils).setdefault(
        "finalize_model_grads_with_expert_adapter_sync",
        lambda *args, **kwargs: distributed.finalize_model_grads(*args, **kwargs),
    )


ADAPTERS: dict[str, Callable[[Any], object]] = {
    "megatron.core.tensor_parallel.random": _track_cpu_generator,
    "megatron.core.optimizer.distrib_optimizer": _load_checkpoints,
    "megatron.core.dist_checkpointing.validation": _restore_numpy_product,
    "megatron.core.transformer.moe.moe_utils": lambda module: vars(module).setdefault("te_general_gemm", None),
    "mbridge.core.util": _restore_model_type,
    "mbridge.core.llm_bridge": lambda module: vars(module).update(get_gpt_decoder_block_spec=fused_block),
    "megatron.bridge.models.gpt_provider": lambda module: vars(module).update(
        transformer_engine_layer_spec=plain_layer
    ),
    "megatron.bridge.peft.utils": _add_lora_helpers,
}
