"""Record the micro-batches that the model really gets, and make a batch that is worth balancing."""

import importlib
import traceback

from rlpatch.batching import probe
from rlpatch.core.hook import running
from tests.harness.rollouts import Rollouts, make_rollouts
from tests.integration.workers.checks import ALL_THE_WORK
from tests.support import TRAINER

micro_batches = []


def _is_probing():
    return any(frame.f_code is probe.measure.__code__ for frame, _ in traceback.walk_stack(None))


def is_real_pass():
    """Return whether the model is running for the job, and not for the probe or for `verify`."""
    pipeline = running.get("batching")
    return not (pipeline and (pipeline.state.is_trial or _is_probing()))


def watch_micro_batches():
    """Record each micro-batch in `micro_batches`, as whether it is trained on, and its samples' padded lengths."""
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
    """Train without rlpatch, and then with it but without `skip` and `prefix`. Both record their micro-batches."""
    options = {"steps": 1, "before": watch_micro_batches, "after": lambda *_: micro_batches} | options
    return train(shape, **options), train(shape, ALL_THE_WORK | (flags or {}), **options)


def trained_on(rank):
    """Return the samples' lengths in each micro-batch that this rank trained on."""
    return [lengths for training, lengths in rank.extra if training]


def longest_first(rollouts):
    """Return the rollouts with the longest responses first, so that the first rank gets the most work."""
    order = sorted(range(len(rollouts)), key=lambda index: -len(rollouts.responses[index]))
    return Rollouts(
        *([column[index] for index in order] for column in (rollouts.prompts, rollouts.responses)), rollouts.advantages
    )


def as_they_come():
    """Record the micro-batches, with verl's own balancing off: it would leave little to gain on so few samples."""
    if TRAINER == "verl":
        importlib.import_module("tests.harness.verl.workers").Trainer._balance = lambda *_: {}
    watch_micro_batches()


UNEVEN = [longest_first(make_rollouts(1))]
