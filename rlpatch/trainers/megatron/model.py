"""Implement `rlpatch.batching.interfaces.Model` for Megatron, for the batch pipeline and `verify`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpatch.batching.interfaces import Padding
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.batching.prefix_tree import TokenMemory
from rlpatch.core import Cause, Incompatible, origins
from rlpatch.core.bindings import swapped
from rlpatch.planning.memory import Load
from rlpatch.seams import OWN_BUCKETS, LogitsOps
from rlpatch.trainers.megatron import recomputation, saved_state, sharing
from rlpatch.trainers.megatron.ddp import MegatronReplicas
from rlpatch.trainers.megatron.logits import language_model
from rlpatch.trainers.megatron.settings import DROPOUT

if TYPE_CHECKING:
    import torch
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig
    from torch import Tensor
    from torch.nn import Module

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The mean change of a log-prob that another micro-batch shape may cause. A GPU's fp32 products may be in TF32.
TOLERANCE_16_BIT, TOLERANCE_TF32, TOLERANCE_FP32 = 0.15, 0.02, 1e-3
LOGITS_COPIES = 2.5  # with the `logits` patch: themselves, their gradient, and scratch space
# Without `no_sync_func`, which the `overlap` patch sets, Megatron reduces after as many as it saw in the first step.
COUNTS_MICRO_BATCHES = "with overlap_grad_reduce and without the overlap patch, the number of micro-batches must stay"


@dataclass(frozen=True)
class MegatronModel:
    """This rank's model chunks: one, or one for each virtual pipeline stage."""

    chunks: Sequence[DistributedDataParallel]

    @property
    def key(self) -> int:
        """Return the identity of the first chunk, which lasts as long as the model."""
        return id(self.chunks[0])

    @functools.cached_property
    def _language_models(self) -> list[GPTModel]:
        return list(map(language_model, self.chunks))

    @functools.cached_property
    def _modules(self) -> list[Module]:
        return [module for chunk in self.chunks for module in chunk.modules()]

    @functools.cached_property
    def _config(self) -> TransformerConfig:
        return sys.modules["megatron.core.utils"].get_model_config(self.chunks[0])

    @property
    def tolerance(self) -> float:
        """Return how far rounding may move a log-prob on average, by the model's precision and device."""
        if self._config.bf16 or self._config.fp16:
            return TOLERANCE_16_BIT
        return TOLERANCE_TF32 if next(self.chunks[0].parameters()).device.type == "cuda" else TOLERANCE_FP32

    @property
    def context_ranks(self) -> int:
        """Return the context-parallel size."""
        return int(self._config.context_parallel_size)

    @property
    def token_memory(self) -> TokenMemory:
        """Return the relative memory of a computed and of a shared token, for this model's layers."""
        return TokenMemory() if None in self._language_models else sharing.token_memory(self._language_models)

    @property
    def logits_width(self) -> int:
        """Return this TP rank's part of the vocabulary, or 0 if its pipeline stage has no head."""
        last = self._language_models[-1]
        return int(last.output_layer.output_size_per_partition) if last and sharing.has_logits(last) else 0

    def objections(self, *, training: bool) -> Objections:
        """Return what the loaded model allows, by its hooks, its DDP wrapper, its dropout and its layers."""
        objections = Objections()
        if hook := self._foreign_hook():
            why = unknown_code(f"the hook {hook} watches the model")
            objections |= Objections(rerun=why, equate_log_probs=why)  # it may add noise in training
        if training and not MegatronReplicas.of(self.chunks):
            objections |= Objections(rerun=Incompatible("it needs Megatron's own DDP", cause=Cause.SETTINGS))
        elif training and getattr(self.chunks[0].ddp_config, "reuse_grad_buf_for_mxfp8_param_ag", False):
            objections |= Objections(
                rerun=Incompatible("the weights are gathered through the gradients' buffer", cause=Cause.SETTINGS)
            )
        elif training and self.chunks[0].ddp_config.overlap_grad_reduce and self._config.no_sync_func is None:
            objections |= Objections(rerun=Incompatible(COUNTS_MICRO_BATCHES, cause=Cause.SETTINGS))
        if any(type(module).__name__ == "Dropout" and module.p > 0 for module in self._modules):
            objections |= Objections(rebalance=DROPOUT, share_prefixes=DROPOUT, equate_log_probs=DROPOUT)
        if blocker := sharing.sharing_blocker(self._language_models):
            objections |= Objections(share_prefixes=unknown_code(blocker))
        return objections

    def _foreign_hook(self) -> str | None:
        """Return the name of a hook that is neither a library's nor rlpatch's. Hooks may come and go."""
        on_all_modules = vars(sys.modules["torch.nn.modules.module"])
        tables = [on_all_modules[f"_global{name}"] for name in HOOKS]
        for module in self._modules:
            tables += map(vars(module).get, HOOKS)
            tables += (parameter._backward_hooks for parameter in module._parameters.values() if parameter is not None)
        for hook in (hook for table in tables if table for hook in table.values()):
            for function in origins.functions_behind(getattr(hook, "hook", hook)):  # torch wraps some
                if not origins.is_library(function):
                    return origins.name_of(function)
        return None

    def sharer(self, padding: Padding, logits_ops: LogitsOps | None, memory: TokenMemory) -> sharing.Sharer:
        """Return a `Sharer` for the language model in each chunk."""
        return sharing.Sharer(self._language_models, padding, logits_ops, memory)

    @property
    def shares_attention(self) -> bool:
        """Return whether every attention layer can be given only the queries that are computed."""
        return None not in self._language_models and sharing.shares_attention(self._language_models)

    @property
    def recomputes_layers(self) -> bool:
        """Return whether this is a decoder of Megatron's under full recomputation."""
        decoder = self._language_models[0] and self._language_models[0].decoder
        return decoder is not None and decoder.config.recompute_granularity == "full"

    def keeper(self, loads: Sequence[Load]) -> recomputation.Keeper:
        """Return a `Keeper` for the decoder in each chunk."""
        return recomputation.Keeper([model.decoder for model in self._language_models], loads)

    @property
    def exchanges_tokens(self) -> bool:
        """Return whether the experts are spread over several ranks."""
        config = self._config
        return (
            bool(config.num_moe_experts) and config.expert_model_parallel_size * config.expert_tensor_parallel_size > 1
        )

    @property
    def logits_bytes(self) -> float:
        """Return the most memory that one token's logits take on this rank, with their gradient."""
        return float(LOGITS_COPIES * self._config.params_dtype.itemsize * self.logits_width / self.context_ranks)

    def gradients(self, *, reduced: bool) -> Iterator[Tensor]:
        """Yield each DDP bucket's gradients, or with `reduced`, only this DP rank's shard of each."""
        for buffer in (buffer for chunk in self.chunks for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)):
            rank, ranks = (buffer.data_parallel_group.rank(), buffer.data_parallel_group.size()) if reduced else (0, 1)
            yield from (bucket.grad_data.tensor_split(ranks)[rank] for bucket in buffer.buckets)

    @property
    def has_begun_to_reduce(self) -> bool:
        """Return whether overlap has started to reduce any of this rank's buckets."""
        replicas = MegatronReplicas(self.chunks)
        return replicas.overlaps_grad_reduce and replicas.has_begun_to_reduce

    def discard_gradients(self, *, finish_reduction: bool = False) -> None:
        """Zero the gradient buffers. With `finish_reduction`, first wait for the reductions under way."""
        for chunk in self.chunks:
            if finish_reduction:
                chunk.finish_grad_sync()
            chunk.zero_grad_buffer()

    def without_reduction(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which a training schedule neither reduces nor finalizes the gradients."""
        return self._reducing_by(None, overlapped=False)

    @property
    def reduces_in_schedule(self) -> bool:
        """Return whether `finalize_model_grads_func` is Megatron's own. A trainer's may put the reduction off."""
        functions = origins.functions_behind(self._config.finalize_model_grads_func)
        return {origins.package_of(function) for function in functions} - {"rlpatch"} == {"megatron"}

    @contextlib.contextmanager
    def with_reduction(self, *, overlapped: bool) -> Iterator[None]:
        """Return a context for a training schedule, at whose end the gradients have been reduced.

        Without `overlapped`, overlap that rlpatch turned on is off inside. Overlap that the user turned on is part of
        stock, and stays.
        """
        finalize = sys.modules["megatron.core.distributed.finalize_model_grads"].finalize_model_grads
        deferred: list[Callable[[], None]] = []

        def finalize_later(*args: Any, **kwargs: Any) -> None:
            deferred.append(functools.partial(finalize, *args, **kwargs))

        has_stock_settings = not vars(self.chunks[0]).get(OWN_BUCKETS)
        with self._reducing_by(
            finalize if self.reduces_in_schedule else finalize_later, overlapped=overlapped or has_stock_settings
        ):
            yield
            for call in deferred:
                call()

    @contextlib.contextmanager
    def _reducing_by(self, finalize: Callable[..., None] | None, *, overlapped: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for config in (self._config, *(chunk.config for chunk in self.chunks)):
                stack.enter_context(swapped(config, "finalize_model_grads_func", finalize))
                if not overlapped:
                    stack.enter_context(swapped(config, "grad_sync_func", None))
            for chunk in () if overlapped else self.chunks:
                stack.enter_context(swapped(chunk.ddp_config, "overlap_grad_reduce", False))
            yield

    def clear_caches(self) -> None:
        """Free what the model has cached for the lengths that it has run."""
        saved_state.clear_rotary_caches(self._modules)

    def save_state(self, *, only_buffers: bool = False) -> Callable[[], None]:
        """Save the buffers and, unless `only_buffers`, the rest that a pass changes. Return what restores them."""
        return (saved_state.save_buffers if only_buffers else saved_state.save_everything)(self._modules)

    @contextlib.contextmanager
    def perturbed(self, seed: int) -> Iterator[None]:
        """Return a context in which the decoder's input is moved at random, by up to one rounding step."""
        import torch

        generators: dict[torch.device, torch.Generator] = {}

        def perturb(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            hidden = (args[0] if args else kwargs["hidden_states"]).data  # in place, or the peak would be higher
            if hidden.device not in generators:
                generators[hidden.device] = torch.Generator(hidden.device).manual_seed(seed)
            step = torch.finfo(hidden.dtype).eps
            hidden += torch.empty_like(hidden).uniform_(-step, step, generator=generators[hidden.device]).mul_(hidden)

        with contextlib.ExitStack() as stack:
            for model in filter(None, self._language_models):
                if model.decoder.pre_process:
                    stack.callback(model.decoder.register_forward_pre_hook(perturb, with_kwargs=True).remove)
            yield
