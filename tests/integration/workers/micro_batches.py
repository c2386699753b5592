"""Watch what the model really gets."""

import traceback

from rlpatch.batching import probe
from rlpatch.core.hook import running
from tests.integration.workers.checks import ALL_THE_WORK

micro_batches = []


def _is_probing():
    return any(frame.f_code is probe.measure.__code__ for frame, _ in traceback.walk_stack(None))


def is_real_pass():
    """The probe and `verify` also run the model."""
    pipeline = running.get("batching")
    return not (pipeline and (pipeline.state.is_trial or _is_probing()))


def watch_micro_batches():
    """What the model really gets, padding and all, as (training, tokens)."""
    import torch
    from megatron.core.models.gpt import GPTModel

    def note(module, _, kwargs):
        if is_real_pass():
            micro_batches.append(
                (torch.is_grad_enabled(), kwargs["packed_seq_params"].cu_seqlens_q_padded.diff().tolist())
            )

    init = GPTModel.__init__

    def watched(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.decoder.register_forward_pre_hook(note, with_kwargs=True)

    GPTModel.__init__ = watched


def both(train, shape, flags=None, **options):
    options = {"steps": 1, "before": watch_micro_batches, "after": lambda *_: micro_batches} | options
    return train(shape, **options), train(shape, ALL_THE_WORK | (flags or {}), **options)


def trained_on(rank):
    return [lengths for training, lengths in rank.extra if training]
