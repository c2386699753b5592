"""Faults to plant in the patches, for `verify` to find. Each function takes how large to make its fault."""

from rlpatch.batching import execution, loss, pipeline, prefix_tree, probe, state
from rlpatch.batching.objections import Objections


def _without_the_replays_check():
    execution.Execution._check = lambda *_: Objections()


def drop_live_rows(count=1):
    own = pipeline._without_gradient

    def dropping(samples, context, agreed):
        no_backward, no_forward = own(samples, context, agreed)
        live = [number for number, sample in enumerate(samples) if not (sample.is_zero_advantage or sample.is_filler)]
        return no_backward | set(live[: count * ("skip" in agreed.flags and context.training)]), no_forward

    pipeline._without_gradient = dropping
    _without_the_replays_check()


def miscount(share=0.05):
    """While `skip` is on, the loss's denominator is off."""
    own = loss.surrogate
    loss.surrogate = lambda *args: own(*args) * (1 + share * bool(state.active("skip")))


def overstate_prefixes(tokens=1):
    """Samples are taken to agree for longer than they do, and the check on first use does not see it."""
    own = prefix_tree._common

    def too_long(one, other):
        return min(common + tokens, len(one), len(other)) if (common := own(one, other)) > 9 else 0

    prefix_tree._common, probe.Drift.exceeds = too_long, lambda *_: False


def skip_reductions(buckets=1):
    """Under rlpatch's overlap, the first buckets are not reduced among the DP ranks."""
    from types import SimpleNamespace

    from rlpatch.trainers.megatron.buckets import Queue

    own = Queue._start

    def start(self, group, *args, **kwargs):
        if group.ddp_config.overlap_grad_reduce and group in self._groups[1 : 1 + buckets]:
            self._started.add(group)
            group.grad_reduce_handle = SimpleNamespace(wait=lambda: None)
        else:
            own(self, group, *args, **kwargs)

    Queue._start = start


FAULTS = {
    "denominator": ("skip", miscount),
    "dropped row": ("skip", drop_live_rows),
    "wrong prefix": ("prefix", overstate_prefixes),
    "missing reduction": ("overlap", skip_reductions),
}
