"""What `verify` needs of a Megatron model: to train it without stepping, and to put everything back."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlpatch.core.bindings import swapped
from rlpatch.trainers.megatron.checkpoints import MARK
from rlpatch.trainers.megatron.logits import language_model


def _random_tracker() -> Any:
    return sys.modules["megatron.core.tensor_parallel.random"].get_cuda_rng_tracker()


def _draw_other_masks(draws: int) -> None:
    """A job with dropout is as noisy as its masks. Each generator moves on, so ranks that drew alike still do."""
    import torch

    tracker = _random_tracker()
    for stream in (contextlib.nullcontext(), *map(tracker.fork, tracker.get_states())):
        with stream:
            for _ in range(draws):
                torch.rand(1, device=torch.cuda.current_device())


@dataclass(frozen=True)
class MegatronTrials:
    chunks: Sequence[Any]

    @classmethod
    def of(cls, chunks: Sequence[Any]) -> "MegatronTrials | None":
        """None for a model that is not trained, and for Megatron's FSDP."""
        return cls(chunks) if type(chunks[0]).__name__ == "DistributedDataParallel" else None

    @property
    def _buffers(self) -> list[Any]:
        return [each for chunk in self.chunks for each in (*chunk.buffers, *chunk.expert_parallel_buffers)]

    @property
    def obstacle(self) -> str | None:
        if getattr(self.chunks[0].ddp_config, "reuse_grad_buf_for_mxfp8_param_ag", False):
            return "the weights are gathered through the gradients' buffer"
        return None if all(map(language_model, self.chunks)) else "the model has no decoder of Megatron's"

    def gradients(self) -> Iterator[Any]:
        """This rank's share of each bucket, which is all that a distributed optimizer reduces."""
        for buffer in self._buffers:
            rank, ranks = buffer.data_parallel_group.rank(), buffer.data_parallel_group.size()
            yield from (bucket.grad_data.tensor_split(ranks)[rank] for bucket in buffer.buckets)

    def saved_buffers(self) -> Callable[[], None]:
        """Such as an expert bias, which a training pass updates."""
        modules = [module for chunk in self.chunks for module in chunk.modules()]
        kept = [
            (each, name, value.to("cpu", copy=True))
            for each in modules
            for name, value in each._buffers.items()
            if value is not None
        ]

        def restore() -> None:
            for module, name, value in kept:
                if (now := module._buffers[name]).shape == value.shape and not now.is_inference():
                    now.data.copy_(value)

        return restore

    def saved_random_state(self) -> Callable[[], None]:
        import numpy
        import torch

        tracker = _random_tracker()
        python, arrays, host, device = (
            random.getstate(),
            numpy.random.get_state(),
            torch.get_rng_state(),
            torch.cuda.get_rng_state(),
        )
        tracked = {
            name: each.clone() if torch.is_tensor(each) else each.clone_state()
            for name, each in tracker.get_states().items()
        }

        def restore() -> None:
            random.setstate(python)
            numpy.random.set_state(arrays)
            torch.cuda.set_rng_state(device)
            torch.set_rng_state(host)
            tracker.set_states(
                {name: each.clone() if torch.is_tensor(each) else each.clone_state() for name, each in tracked.items()}
            )

        return restore

    @contextlib.contextmanager
    def without_own_overlap(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for chunk in self.chunks if vars(self.chunks[0]).get(MARK) else ():
                stack.enter_context(swapped(chunk.ddp_config, "overlap_grad_reduce", False))
                stack.enter_context(swapped(chunk.config, "grad_sync_func", None))
            yield

    @contextlib.contextmanager
    def rounding_otherwise(self, seed: int) -> Iterator[None]:
        """The decoder's input moves by up to one rounding step, so every later rounding falls anew."""
        import torch

        generators: dict[Any, Any] = {}
        _draw_other_masks(seed)

        def nudge(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            if hidden.device not in generators:
                generators[hidden.device] = torch.Generator(hidden.device).manual_seed(seed)
            step = torch.finfo(hidden.dtype).eps
            nudged = hidden + hidden.detach() * torch.empty_like(hidden).uniform_(
                -step, step, generator=generators[hidden.device]
            )
            return ((nudged, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": nudged})

        with contextlib.ExitStack() as stack:
            for decoder in (language_model(chunk).decoder for chunk in self.chunks):
                if decoder.pre_process:
                    stack.callback(decoder.register_forward_pre_hook(nudge, with_kwargs=True).remove)
            yield
