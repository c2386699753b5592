"""Make a Megatron model compute shared tokens once, by hooks on its own modules.

The decoder gets one of each set of equal tokens. Attention gets whole keys, and where it can, only those tokens'
queries. Any other module that mixes tokens gets the samples whole again. The head gets only the tokens whose log-probs
are read.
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
from rlpatch.batching.interfaces import Padding, Sharing
from rlpatch.batching.prefix_tree import TokenMemory
from rlpatch.core.bindings import overridden
from rlpatch.planning.memory import Load
from rlpatch.planning.padding import rounded_up
from rlpatch.seams import LogitsOps
from rlpatch.trainers.megatron import shared_attention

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


def shares_attention(models: list[GPTModel]) -> bool:
    """Return whether all the attention in these chunks can run on the computed tokens' queries alone."""
    mixers = [mixer for model in models for mixer in _mixers(model)]
    return all(
        _is_plain_attention(mixer) and shared_attention.takes_shared_queries(mixer.core_attention) for mixer in mixers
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

    A shared token has a query, key and value for a while, and keeps some of them. That is a larger part of a layer
    whose MLP keeps less, as it does when it is recomputed.
    """
    config = models[0].config
    recomputed = getattr(config, "recompute_modules", None) or () if config.recompute_granularity == "selective" else ()
    keeps_less = not {"mlp", "moe"}.isdisjoint(recomputed) or config.fp8 or config.cpu_offloading
    if all(_is_plain_attention(mixer) for model in models for mixer in _mixers(model)):
        return TokenMemory(1.2, 0.45) if keeps_less else TokenMemory()
    return TokenMemory(1.2, 1.0) if keeps_less else TokenMemory(shared=0.75)  # the projections get the samples whole


@dataclass(frozen=True)
class _Positions:
    """The arrays of `prefix_tree.SharedTokens`, on the device."""

    computed: Tensor
    spread: Tensor
    segments: shared_attention.Segments | None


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
    _next: Sharing | None = None
    _in_attention: _Positions | None = None
    _at_head: list[tuple[Tensor, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        state, self._config = sys.modules["megatron.core.parallel_state"], self.models[0].config
        self._context = state.get_context_parallel_rank(), state.get_context_parallel_world_size()
        self._slices = state.get_tensor_model_parallel_world_size() if self._config.sequence_parallel else 1
        self._slice = state.get_tensor_model_parallel_rank() if self._config.sequence_parallel else 0
        self._multiple = math.lcm(self.padding.alignment, self.padding.total_multiple)

    def foresee(self, token_ids: list[Integers], num_response_tokens: list[int] | None) -> Sharing:
        """Work out which tokens of a micro-batch to compute. Without response lengths, the head gets all."""
        widths = [len(ids) + -len(ids) % self.padding.alignment for ids in token_ids]
        widths[-1] += -sum(widths) % self.padding.total_multiple
        tokens = prefix_tree.sharing_of(token_ids, widths, num_response_tokens or [0] * len(widths), self._context)
        whole, computed = len(tokens.spread), rounded_up(len(tokens.computed), self._multiple)
        size = self.memory.of(whole, whole - computed)
        if size >= whole:  # sharing would take more memory
            size = computed = whole
        trims_head = num_response_tokens is not None and len(tokens.with_logits) < MOST_WITH_LOGITS * whole
        has_whole_head = not trims_head or getattr(self._config, "mtp_num_layers", None)
        ranks, with_logits = self._context[1], whole if has_whole_head else len(tokens.with_logits)
        return Sharing(tokens, Load(size * ranks, computed * ranks, with_logits=with_logits * ranks), trims_head)

    def expect(self, sharing: Sharing) -> None:
        """Announce the next micro-batch."""
        self._next = sharing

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
                        core = mixer.core_attention
                        spread = functools.partial(self._for_kernel, mixer.get_query_key_value_tensors)
                        stack.enter_context(overridden(mixer, "get_query_key_value_tensors", spread))
                        stack.enter_context(overridden(core, "forward", functools.partial(_attend, core, core.forward)))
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
        whole, computed = len(sharing.tokens.spread), _filled(sharing.tokens.computed, self._multiple)
        shares = sharing.load.computed < whole * self._context[1]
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
        segments = _segments(sharing.tokens, len(computed), hidden) if self._context[1] == 1 else None
        positions = _Positions(_on_device(computed, hidden), _on_device(sharing.tokens.spread, hidden), segments)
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
        """Return the query, key and value with every sample whole again, for the rotary embedding. A gate stays."""
        tensors, positions = original(*args, **kwargs), self._in_attention
        if positions is None:
            return tensors
        return *(_take(tensor, positions.spread) for tensor in tensors[:3]), *tensors[3:]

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
        if not (self._next and self._next.trims_head and args):
            return None
        sharing = self._next.tokens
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


def _attend(core_attention: Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Take the place of the attention kernel's module: given whole samples, return the computed tokens' attention."""
    if (positions := _plan_in(kwargs)) is None:
        return forward(*args, **kwargs)
    output = None
    if positions.segments and shared_attention.takes_shared_queries(core_attention):
        output = shared_attention.attend(core_attention, forward, positions.computed, positions.segments, args, kwargs)
    return _pick(forward(*args, **kwargs), positions.computed) if output is None else output


def _segments(tokens: prefix_tree.SharedTokens, queries: int, like: Tensor) -> shared_attention.Segments:
    keys, query_lengths, key_lengths = prefix_tree.segments_of(tokens, queries)
    bounds = (_on_device(prefix_tree.bounds_of(lengths), like).int() for lengths in (query_lengths, key_lengths))
    longest = int(query_lengths.max()), int(key_lengths.max())
    return shared_attention.Segments(_on_device(keys, like), next(bounds), next(bounds), *longest)


def _on_device(positions: Integers, like: Tensor) -> Tensor:
    return sys.modules["torch"].from_numpy(positions).to(like.device, non_blocking=True)
