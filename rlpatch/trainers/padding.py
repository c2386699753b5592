"""Find out how each trainer pads a micro-batch, from its own functions wherever it has them."""

from __future__ import annotations

import inspect
import math
import sys
from typing import TYPE_CHECKING

from rlpatch.batching.interfaces import Padding

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from omegaconf import DictConfig
    from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
    from skyrl.backends.skyrl_train.workers.megatron.megatron_model_wrapper import MegatronModelWrapper
    from torch import Tensor
    from verl.workers.actor.dp_actor import DataParallelPPOActor
    from verl.workers.config import McoreEngineConfig
    from verl.workers.engine.fsdp import FSDPEngine

SKYRL_PACKING = "skyrl.backends.skyrl_train.distributed.megatron.packing_utils"
VERL_PACKING = "verl.models.mcore.util"


def of_skyrl(model: MegatronModelWrapper, config: TransformerConfig, data: TrainingInputBatch) -> Padding:
    """Return how SkyRL pads this batch's micro-batches on Megatron."""
    packs, utilities = model.remove_microbatch_padding, sys.modules[SKYRL_PACKING]
    align = utilities.get_packed_seq_align_size if packs else utilities.get_unpacked_seq_align_size
    known = {
        "tp_size": config.tensor_model_parallel_size,
        "cp_size": config.context_parallel_size,
        "fp8_enabled": bool(config.fp8),
        "fp8_recipe": getattr(config, "fp8_recipe", None),
    }
    alignment = align(**{name: known[name] for name in known.keys() & inspect.signature(align).parameters})
    if packs:
        return Padding(alignment, filler_rows=True)
    # The logits are padded back to the batch's whole width.
    alignment = math.lcm(alignment, getattr(model, "_seq_align", 1))
    return Padding(alignment, rectangular=True, least_width=data["sequences"].shape[1], filler_rows=True)


def of_verl_megatron(settings: McoreEngineConfig | DictConfig, config: TransformerConfig, ids: Tensor) -> Padding:
    """Return how verl pads on Megatron. `settings` is its `megatron` section, which lacks these keys before 0.7."""
    cp, packs = config.context_parallel_size, settings.get("use_remove_padding", True)
    zigzag = cp > 1 and not (packs and getattr(config, "experimental_attention_variant", None) == "dsv4_hybrid")
    alignment, total = config.tensor_model_parallel_size * cp * (2 if zigzag else 1), 1
    if not packs:
        to_longest = settings.get("pad_bshd_to_minibatch_max", False) and ids.is_nested
        return Padding(alignment, rectangular=True, least_width=int(ids.offsets().diff().max()) if to_longest else 0)
    if config.fp8:
        for_fp8 = getattr(sys.modules.get(VERL_PACKING), "_compute_fp8_thd_align_size", None)
        alignment, total = for_fp8(alignment) if for_fp8 else (math.lcm(alignment, 16), 1)
    if settings.get("pad_to_length", False):
        total = math.lcm(total, settings.get("pad_to_length_bucket"), cp)
    return Padding(alignment, total)


def of_verl_fsdp(trainer: FSDPEngine | DataParallelPPOActor, ids: Tensor) -> Padding:
    """Return how verl pads on FSDP. In the legacy actor, padded samples keep the whole batch's width."""
    if not trainer.use_remove_padding:
        return Padding(rectangular=True, least_width=0 if ids.is_nested else ids.shape[-1])
    return Padding(total_multiple=trainer.pad_to_length_bucket if getattr(trainer, "pad_to_length", False) else 1)
