"""Faults to plant in the patches, for `verify` to find. Each function takes how large to make its fault."""

from dataclasses import replace


def drop_live_rows(count=1):
    from rlpatch.regrouping import passes

    own = passes._without_dead_rows

    def dropping(rows, sampled):
        rows, stands_for = own(rows, sampled)
        live = [number for number, row in enumerate(rows) if not row.is_dead and row.is_wanted]
        is_first_step = next(steps) % 2 == 0
        dropped = live[:count] if is_first_step else []
        return [replace(row, is_wanted=False) if at in dropped else row for at, row in enumerate(rows)], stands_for

    steps = iter(range(10**6))
    passes._without_dead_rows = dropping


def miscount(share=0.05):
    """Where dead rows are left out, the loss's denominator is off."""
    from rlpatch import regrouping
    from rlpatch.regrouping import passes

    own = passes._Moved._weighed

    def weighed(self, grouped, number, loss):
        factor = 1 + share * ("skip" in regrouping.current().wishes)
        inner = own(self, grouped, number, loss)
        return lambda *args: (lambda value, *rest: (value * factor, *rest))(*inner(*args))

    passes._Moved._weighed = weighed


def overstate_prefixes(tokens=1):
    """Rows are taken to agree for longer than they do. The check on first use cannot see it."""
    from rlpatch.patches import prefix
    from rlpatch.planning import prefixes

    own, sharing_of = prefixes._common, prefixes.sharing_of

    def too_long(*args):
        prefixes._common = lambda one, other: (
            min(common + tokens, len(one), len(other)) if (common := own(one, other)) > 9 else 0
        )
        try:
            return sharing_of(*args)
        finally:
            prefixes._common = own

    prefixes.sharing_of, prefix._check = too_long, lambda *_: 0.0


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
