"""Make a Megatron model compute shared tokens once, by hooks on its own modules.

The decoder gets one of each set of equal tokens. Whatever mixes tokens, such as attention, gets the samples whole
again, so its kernel sees what it would have seen. The head gets only the tokens whose log-probs are read.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlpatch.batching import prefix_tree
from rlpatch.batching.interfaces import Padding
from rlpatch.batching.prefix_tree import TokenMemory
from rlpatch.seams import LogitsOps

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from torch import Tensor
    from torch.nn import Module

    from rlpatch.batching.prefix_tree import Integers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a module's call, as a pre-hook may replace them
DECODERS = ("TransformerBlock", "MambaStack", "HybridStack")
LAYERS = ("TransformerLayer", "MoETransformerLayer", "MLPLayer", "MambaLayer")
ATTENDING = ("forward", "get_query_key_value_tensors", "_get_core_attention_extra_kwargs")
NOT_IN_A_PASS = {"__init__", "sharded_state_dict", "get_layer_static_inputs"}
# It rides on the packed sequence parameters, since recomputation calls the layers again after other micro-batches.
PLAN = "rlpatch_sharing"
MOST_WITH_LOGITS = 0.9  # of the tokens; with more, the head is given them all


def _kind(module: Module) -> str:
    """Return the name of the module's class, or of its nearest base that has code which a pass may run."""
    for kind in type(module).__mro__:
        methods = {name for name, attribute in vars(kind).items() if callable(attribute)}
        if kind.__name__ in (*LAYERS, *DECODERS) or methods - NOT_IN_A_PASS:
            break
    return str(kind.__name__)


def _mixers(model: GPTModel) -> list[Module]:
    """Return the modules that mix tokens: each layer's attention or Mamba mixer."""
    candidates = (layer._modules.get(name) for layer in model.decoder.layers for name in ("self_attention", "mixer"))
    return [module for module in candidates if module is not None and type(module).__name__ != "IdentityOp"]


def _is_plain_attention(mixer: Module) -> bool:
    plain, kind = sys.modules["megatron.core.transformer.attention"].SelfAttention, type(mixer)
    return issubclass(kind, plain) and all(
        getattr(kind, name, None) is getattr(plain, name, None) for name in ATTENDING
    )


def has_logits(model: GPTModel) -> bool:
    """Return whether this chunk ends in a language-model head."""
    return bool(model.post_process and hasattr(model.output_layer, "output_size_per_partition"))


def sharing_blocker(models: list[GPTModel]) -> str | None:
    """Return why these chunks cannot share tokens between samples, or None."""
    if None in models:
        return "the model has no decoder of Megatron's"
    config = models[0].config
    kinds = {_kind(model.decoder) for model in models} - {*DECODERS}
    kinds |= {_kind(layer) for model in models for layer in model.decoder.layers} - {*LAYERS}
    if kinds:
        return f"rlpatch does not know how {min(kinds)} mixes its tokens"
    if getattr(config, "cuda_graph_impl", None) not in (None, "none"):
        return "CUDA graphs need fixed shapes"
    if any(getattr(config, name, None) for name in ("enable_hyper_connections", "moe_n_hash_layers")):
        return "the layers take more than one hidden state for each token"
    if getattr(config, "mtp_num_layers", None) and getattr(config, "pipeline_model_parallel_layout", None):
        return "a custom pipeline layout may put the MTP head on a stage of its own"
    return None


def token_memory(models: list[GPTModel]) -> TokenMemory:
    """Return the memory of a computed and of a shared token in these layers, relative to a token in stock.

    A shared token keeps its query, key, value and attention output. That is a larger part of a layer whose MLP keeps
    less, as it does when it is recomputed.
    """
    config = models[0].config
    recomputed = getattr(config, "recompute_modules", None) or () if config.recompute_granularity == "selective" else ()
    keeps_less = not {"mlp", "moe"}.isdisjoint(recomputed) or config.fp8 or config.cpu_offloading
    if all(_is_plain_attention(mixer) for model in models for mixer in _mixers(model)):
        return TokenMemory(1.2, 0.45) if keeps_less else TokenMemory()
    return TokenMemory(1.2, 1.0) if keeps_less else TokenMemory(shared=0.75)  # the projections get the samples whole


@dataclass(frozen=True)
class _Positions:
    """The `computed` and `spread` arrays of `prefix_tree.SharedTokens`, on the device."""

    computed: Tensor
    spread: Tensor


def _take(tokens: Tensor, positions: Tensor) -> Tensor:
    """Return the tokens at positions that may repeat.

    It is an embedding lookup, whose backward pass adds up the copies' gradients in a fixed order, and in fp32.
    """
    if len(positions) * tokens[0].numel() >= 1 << 31:  # CUDA's kernel overflows there before pytorch#165095
        return _pick(tokens, positions)
    flat = sys.modules["torch"].nn.functional.embedding(positions, tokens.flatten(1))
    return flat.view(len(positions), *tokens.shape[1:])


def _pick(tokens: Tensor, positions: Tensor) -> Tensor:
    return tokens.index_select(0, positions)


def _filled(positions: Integers, multiple: int) -> Integers:
    """Pad the positions to a multiple with copies of the first, whose results nothing reads."""
    import numpy

    return numpy.concatenate([positions, positions[:1].repeat(-len(positions) % multiple)])


def _hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def _with_hidden(args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> Arguments:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def _plan_in(kwargs: dict[str, Any]) -> _Positions | None:
    return getattr(kwargs.get("packed_seq_params"), PLAN, None)


@dataclass
class Sharer:
    """The hooks that share prefixes, and their counts. It implements `rlpatch.batching.interfaces.PrefixSharer`."""

    models: list[GPTModel]
    padding: Padding
    logits_ops: LogitsOps | None
    memory: TokenMemory
    tokens: int = 0
    computed: int = 0
    misfits: int = 0
    _next: prefix_tree.SharedTokens | None = None
    _picks_for_head: bool = False
    _in_attention: _Positions | None = None
    _at_head: list[tuple[Tensor, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        state, self._config = sys.modules["megatron.core.parallel_state"], self.models[0].config
        self._context = state.get_context_parallel_rank(), state.get_context_parallel_world_size()
        self._slices = state.get_tensor_model_parallel_world_size() if self._config.sequence_parallel else 1
        self._slice = state.get_tensor_model_parallel_rank() if self._config.sequence_parallel else 0
        self._multiple = math.lcm(self.padding.alignment, self.padding.total_multiple)

    def expect(self, token_ids: list[Integers], num_response_tokens: list[int] | None) -> None:
        """Work out which tokens of the next micro-batch to compute. Without response lengths, the head gets all."""
        widths = [len(ids) + -len(ids) % self.padding.alignment for ids in token_ids]
        widths[-1] += -sum(widths) % self.padding.total_multiple
        self._picks_for_head = num_response_tokens is not None
        self._next = prefix_tree.sharing_of(token_ids, widths, num_response_tokens or [0] * len(widths), self._context)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Return a context in which the decoder, the mixers and the head have their hooks."""
        with contextlib.ExitStack() as stack:

            def hook(
                module: Module, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
            ) -> None:
                if before:
                    stack.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
                if after:
                    stack.callback(module.register_forward_hook(after, with_kwargs=True).remove)

            for model in self.models:
                hook(model.decoder, self._enter_decoder, self._leave_decoder)
                for mixer in _mixers(model):
                    if _is_plain_attention(mixer):
                        hook(mixer, self._enter_attention)
                        hook(mixer.linear_proj, self._leave_kernel)
                        original = mixer.get_query_key_value_tensors
                        vars(mixer)["get_query_key_value_tensors"] = functools.partial(self._for_kernel, original)
                        stack.callback(vars(mixer).pop, "get_query_key_value_tensors")
                    else:
                        hook(mixer, self._enter_mixer, self._leave_mixer)
                if has_logits(model) and not getattr(self._config, "mtp_num_layers", None):
                    hook(model.output_layer, self._enter_head)
                    hook(model, after=self._leave_model)
            yield

    def _across_slices(self, move: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, positions: Tensor) -> Tensor:
        """Select tokens by `move`, also where sequence parallelism has given each TP rank a slice of them."""
        if self._slices > 1:
            hidden = sys.modules["megatron.core.tensor_parallel"].gather_from_sequence_parallel_region(hidden)
        return move(hidden, positions.view(self._slices, -1)[self._slice])

    def _enter_decoder(self, decoder: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Give the decoder only the tokens to compute, unless that would take more memory."""
        sharing, packed = self._next, kwargs.get("packed_seq_params")
        if sharing is None:
            return None
        hidden = _hidden(args, kwargs) if decoder.pre_process else decoder.input_tensor
        whole, computed = len(sharing.spread), _filled(sharing.computed, self._multiple)
        shares = self.memory.of(whole, whole - len(computed)) < whole
        # A later stage sees from its input whether the first one found the samples where they were foreseen.
        expected = len(computed) if shares and not decoder.pre_process else whole
        if (
            packed is None
            or kwargs.get("padding_mask") is not None
            or hidden.shape[:2] != (expected // self._slices, 1)
        ):
            self._next, self.misfits = None, self.misfits + 1
            return None
        self.tokens, self.computed = self.tokens + whole, self.computed + (len(computed) if shares else whole)
        if not shares:
            return None
        positions = _Positions(*(_on_device(indices, hidden) for indices in (computed, sharing.spread)))
        setattr(packed, PLAN, positions)
        if not decoder.pre_process:
            return None
        return _with_hidden(args, kwargs, self._across_slices(_pick, hidden, positions.computed))

    def _leave_decoder(self, decoder: Module, _: object, kwargs: dict[str, Any], hidden: Tensor) -> Tensor | None:
        positions = _plan_in(kwargs)
        if not (positions and decoder.post_process):
            return None
        return self._across_slices(_take, hidden, positions.spread)

    def _enter_attention(self, _: object, __: object, kwargs: dict[str, Any]) -> None:
        self._in_attention = _plan_in(kwargs)

    def _for_kernel(self, original: Callable[..., tuple[Tensor, ...]], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Return the query, key and value with every sample whole again, for the attention kernel."""
        tensors, positions = original(*args, **kwargs), self._in_attention
        return tensors if positions is None else tuple(_take(tensor, positions.spread) for tensor in tensors)

    def _leave_kernel(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if (positions := self._in_attention) is None:
            return None
        return (_pick(args[0], positions.computed), *args[1:]), kwargs

    def _enter_mixer(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if (positions := _plan_in(kwargs)) is None:
            return None
        return _with_hidden(args, kwargs, self._across_slices(_take, _hidden(args, kwargs), positions.spread))

    def _leave_mixer(
        self, _: object, __: object, kwargs: dict[str, Any], output: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...] | None:
        if (positions := _plan_in(kwargs)) is None:
            return None
        return self._across_slices(_pick, output[0], positions.computed), *output[1:]

    def _enter_head(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Give the head only the tokens whose log-probs are read."""
        sharing = self._next
        if not (
            sharing
            and self._picks_for_head
            and args
            and len(sharing.with_logits) < MOST_WITH_LOGITS * len(sharing.spread)
        ):
            return None
        needed = sharing.with_logits if len(sharing.with_logits) else sharing.spread[:1] * 0
        positions = _on_device(_filled(needed, self._multiple), args[0])
        self._at_head.append((positions[: len(needed)], len(sharing.spread)))
        return (self._across_slices(_pick, args[0], positions), *args[1:]), kwargs

    def _leave_model(self, _: object, __: object, ___: object, logits: Tensor) -> Tensor | None:
        """Put those tokens' logits back in their positions, with zeros for the others."""
        if not self._at_head:
            return None
        positions, whole = self._at_head.pop()

        def place(values: Tensor) -> Tensor:
            return values.new_zeros((1, whole, values.shape[-1])).index_copy_(1, positions, values[:, : len(positions)])

        return self.logits_ops.padded(self.logits_ops.take(logits), place) if self.logits_ops else place(logits)


def _on_device(positions: Integers, like: Tensor) -> Tensor:
    return sys.modules["torch"].from_numpy(positions).to(like.device, non_blocking=True)
