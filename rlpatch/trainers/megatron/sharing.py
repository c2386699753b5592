"""Make a Megatron model compute shared tokens once, by hooks on its own modules.

The decoder gets one of each set of equal tokens. Whatever mixes tokens, such as attention, gets the rows whole again,
so its kernel sees what it would have seen. The head gets only the tokens whose log-probs are read.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlpatch.batching import prefix_tree
from rlpatch.batching.interfaces import Padding
from rlpatch.batching.prefix_tree import TokenMemory
from rlpatch.seams import Scorer

DECODERS = ("TransformerBlock", "MambaStack", "HybridStack")
LAYERS = ("TransformerLayer", "MoETransformerLayer", "MLPLayer", "MambaLayer")
ATTENDING = ("forward", "get_query_key_value_tensors", "_get_core_attention_extra_kwargs")
NOT_IN_A_PASS = {"__init__", "sharded_state_dict", "get_layer_static_inputs"}
# It rides on the packed sequence parameters, since recomputation calls the layers again after other micro-batches.
PLAN = "rlpatch_sharing"
MOST_WITH_LOGITS = 0.9  # of the tokens; with more, the head is given them all


def _kind(module: Any) -> str:
    """Its class's name, or that of the nearest base that has code which a pass may run."""
    for kind in type(module).__mro__:
        methods = {name for name, each in vars(kind).items() if callable(each)}
        if kind.__name__ in (*LAYERS, *DECODERS) or methods - NOT_IN_A_PASS:
            break
    return str(kind.__name__)


def _mixers(model: Any) -> list[Any]:
    found = (layer._modules.get(name) for layer in model.decoder.layers for name in ("self_attention", "mixer"))
    return [each for each in found if each is not None and type(each).__name__ != "IdentityOp"]


def _is_plain_attention(mixer: Any) -> bool:
    plain, kind = sys.modules["megatron.core.transformer.attention"].SelfAttention, type(mixer)
    return issubclass(kind, plain) and all(
        getattr(kind, name, None) is getattr(plain, name, None) for name in ATTENDING
    )


def has_logits(model: Any) -> bool:
    """Return whether this chunk ends in a language-model head."""
    return bool(model.post_process and hasattr(model.output_layer, "output_size_per_partition"))


def obstacle(models: list[Any]) -> str | None:
    """Return what in these chunks keeps samples from sharing tokens."""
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


def token_memory(models: list[Any]) -> TokenMemory:
    """A shared token keeps its query, key, value and attention output. That is more of a layer whose MLP keeps less."""
    config = models[0].config
    recomputed = getattr(config, "recompute_modules", None) or () if config.recompute_granularity == "selective" else ()
    keeps_less = not {"mlp", "moe"}.isdisjoint(recomputed) or config.fp8 or config.cpu_offloading
    if all(_is_plain_attention(mixer) for model in models for mixer in _mixers(model)):
        return TokenMemory(1.2, 0.45) if keeps_less else TokenMemory()
    return TokenMemory(1.2, 1.0) if keeps_less else TokenMemory(shared=0.75)  # the projections get the samples whole


@dataclass(frozen=True)
class _Places:
    """Indices along the tokens, on the device."""

    computed: Any
    spread: Any


def _take(tokens: Any, places: Any) -> Any:
    """As an embedding, whose backward pass adds up the copies' gradients in a fixed order, and in fp32."""
    if len(places) * tokens[0].numel() >= 1 << 31:  # CUDA's kernel overflows there before pytorch#165095
        return _pick(tokens, places)
    flat = sys.modules["torch"].nn.functional.embedding(places, tokens.flatten(1))
    return flat.view(len(places), *tokens.shape[1:])


def _pick(tokens: Any, places: Any) -> Any:
    return tokens.index_select(0, places)


def _filled(places: Any, multiple: int) -> Any:
    """With copies of the first, whose results nothing reads."""
    import numpy

    return numpy.concatenate([places, places[:1].repeat(-len(places) % multiple)])


def _hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs["hidden_states"]


def _with_hidden(args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def _plan_in(kwargs: dict[str, Any]) -> _Places | None:
    return getattr(kwargs.get("packed_seq_params"), PLAN, None)


@dataclass
class Sharer:
    models: list[Any]
    padding: Padding
    scorer: Scorer | None
    memory: TokenMemory
    tokens: int = 0
    computed: int = 0
    misfits: int = 0
    _next: prefix_tree.Sharing | None = None
    _picks_for_head: bool = False
    _in_attention: _Places | None = None
    _at_head: list[tuple[Any, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        state, self._config = sys.modules["megatron.core.parallel_state"], self.models[0].config
        self._context = state.get_context_parallel_rank(), state.get_context_parallel_world_size()
        self._slices = state.get_tensor_model_parallel_world_size() if self._config.sequence_parallel else 1
        self._slice = state.get_tensor_model_parallel_rank() if self._config.sequence_parallel else 0
        self._multiple = math.lcm(self.padding.alignment, self.padding.total_multiple)

    def expect(self, token_ids: list[Any], num_response_tokens: list[int] | None) -> None:
        widths = [len(ids) + -len(ids) % self.padding.alignment for ids in token_ids]
        widths[-1] += -sum(widths) % self.padding.total_multiple
        self._picks_for_head = num_response_tokens is not None
        self._next = prefix_tree.sharing_of(token_ids, widths, num_response_tokens or [0] * len(widths), self._context)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def hook(module: Any, before: Any = None, after: Any = None) -> None:
                for register, each in (
                    (module.register_forward_pre_hook, before),
                    (module.register_forward_hook, after),
                ):
                    if each:
                        stack.callback(register(each, with_kwargs=True).remove)

            for model in self.models:
                hook(model.decoder, self._enter_decoder, self._leave_decoder)
                for mixer in _mixers(model):
                    if _is_plain_attention(mixer):
                        hook(mixer, self._enter_attention)
                        hook(mixer.linear_proj, self._leave_kernel)
                        own = mixer.get_query_key_value_tensors
                        vars(mixer)["get_query_key_value_tensors"] = functools.partial(self._for_kernel, own)
                        stack.callback(vars(mixer).pop, "get_query_key_value_tensors")
                    else:
                        hook(mixer, self._enter_mixer, self._leave_mixer)
                if has_logits(model) and not getattr(self._config, "mtp_num_layers", None):
                    hook(model.output_layer, self._enter_head)
                    hook(model, after=self._leave_model)
            yield

    def _across_slices(self, move: Any, hidden: Any, places: Any) -> Any:
        """Outside the linear layers, sequence parallelism gives each TP rank a slice of the tokens."""
        if self._slices > 1:
            hidden = sys.modules["megatron.core.tensor_parallel"].gather_from_sequence_parallel_region(hidden)
        return move(hidden, places.view(self._slices, -1)[self._slice])

    def _enter_decoder(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sharing, packed = self._next, kwargs.get("packed_seq_params")
        if sharing is None:
            return None
        hidden = _hidden(args, kwargs) if decoder.pre_process else decoder.input_tensor
        whole, computed = len(sharing.spread), _filled(sharing.computed, self._multiple)
        shares = self.memory.of(whole, whole - len(computed)) < whole
        # A later stage sees from its input whether the first one found the rows where they were foreseen.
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
        places = _Places(*(_on_device(each, hidden) for each in (computed, sharing.spread)))
        setattr(packed, PLAN, places)
        if not decoder.pre_process:
            return None
        return _with_hidden(args, kwargs, self._across_slices(_pick, hidden, places.computed))

    def _leave_decoder(self, decoder: Any, _: object, kwargs: dict[str, Any], hidden: Any) -> Any:
        places = _plan_in(kwargs)
        if not (places and decoder.post_process):
            return None
        return self._across_slices(_take, hidden, places.spread)

    def _enter_attention(self, _: object, __: object, kwargs: dict[str, Any]) -> None:
        self._in_attention = _plan_in(kwargs)

    def _for_kernel(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        tensors, places = own(*args, **kwargs), self._in_attention
        return tensors if places is None else tuple(_take(each, places.spread) for each in tensors)

    def _leave_kernel(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        places = self._in_attention
        return places and ((_pick(args[0], places.computed), *args[1:]), kwargs)

    def _enter_mixer(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        places = _plan_in(kwargs)
        return places and _with_hidden(args, kwargs, self._across_slices(_take, _hidden(args, kwargs), places.spread))

    def _leave_mixer(self, _: object, __: object, kwargs: dict[str, Any], output: Any) -> Any:
        places = _plan_in(kwargs)
        return places and (self._across_slices(_pick, output[0], places.computed), *output[1:])

    def _enter_head(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sharing = self._next
        if not (
            sharing
            and self._picks_for_head
            and args
            and len(sharing.with_logits) < MOST_WITH_LOGITS * len(sharing.spread)
        ):
            return None
        needed = sharing.with_logits if len(sharing.with_logits) else sharing.spread[:1] * 0
        places = _on_device(_filled(needed, self._multiple), args[0])
        self._at_head.append((places[: len(needed)], len(sharing.spread)))
        return (self._across_slices(_pick, args[0], places), *args[1:]), kwargs

    def _leave_model(self, _: object, __: object, ___: object, logits: Any) -> Any:
        if not self._at_head:
            return None
        places, whole = self._at_head.pop()

        def place(rows: Any) -> Any:
            return rows.new_zeros((1, whole, rows.shape[-1])).index_copy_(1, places, rows[:, : len(places)])

        return self.scorer.padded(self.scorer.take(logits), place) if self.scorer else place(logits)


def _on_device(places: Any, like: Any) -> Any:
    return sys.modules["torch"].from_numpy(places).to(like.device, non_blocking=True)
