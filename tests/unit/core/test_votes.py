"""Patches that decide together, on forked ranks that share a real store."""

import contextlib
import datetime
import os
import sys
import types

import pytest
import torch
import torch.distributed as dist

from rlpatch import seams
from rlpatch.core import LivePatch, Patch, Site, Upstream, votes
from rlpatch.core.engine import Engine
from rlpatch.tools.rehearsal.ranks import RankFailedError, fork_ranks
from rlpatch.trainers.torch import find_peers
from tests.harness import collectives

SOURCE = "def plan(x):\n    return 'stock'\ndef other(x):\n    return 'stock'"


def rank():
    return int(os.environ["RANK"])


def fail_on(culprit):
    if rank() == culprit:
        raise ValueError("our bug")


def decide(call):
    lowest = call.agree(x=votes.Min(call.argument("x") + rank()))["x"]
    with call.commit():
        return lowest


def job(work, ranks=3, source=lambda: SOURCE, **parts):
    """Run `work(module)` on patched ranks. Return each rank's result, and the patch's outcome on each."""

    def run():
        module = sys.modules["voting_toy"] = types.ModuleType("voting_toy")
        exec(source(), vars(module))
        patch = Patch("toy", is_collective=True, **{"wraps": {seams.SPLIT: decide}} | parts)
        live = LivePatch(patch, votes=votes.Votes("toy", find_peers))
        sites = {seams.SPLIT: [Site("voting_toy:plan", takes="x")], seams.PASS: [Site("voting_toy:other", takes="x")]}
        engine = Engine([live], [Upstream("voting_toy", "voting_toy", sites)])
        engine.start()
        dist.init_process_group("gloo")
        engine.meet_peers()
        result = work(module)
        dist.barrier()  # rank 0 holds the store
        return result, live.outcome()

    return zip(*fork_ranks(ranks, run, timeout_s=60), strict=True)


def test_all_get_the_minimum_with_no_collective_and_old_keys_go():
    def work(module):
        store = find_peers().store
        dist.barrier()
        before, collectives_before = store.num_keys(), dist.group.WORLD._get_sequence_number_for_group()
        results = [module.plan(x) for x in range(-3, 47)]
        return (
            results,
            store.num_keys() - before,
            dist.group.WORLD._get_sequence_number_for_group() - collectives_before,
        )

    results, _ = job(work)
    for lowest, keys, collectives_made in results:
        assert lowest == list(range(-3, 47))
        assert keys <= 6
        assert collectives_made == 0


def between_the_votes(call):
    lowest = call.agree(x=votes.Min(call.argument("x")))["x"]
    if lowest == 1:
        fail_on(1)
    with call.commit():
        return lowest


def at_entry(call):
    if call.argument("x") == 1:
        fail_on(1)
    return decide(call)


@contextlib.contextmanager
def on_leaving(_):
    yield
    fail_on(1)


@pytest.mark.parametrize(
    ("parts", "patched_calls"),
    [
        ({"start": lambda _: fail_on(1)}, 0),
        ({"wraps": {seams.SPLIT: at_entry}}, 1),
        ({"wraps": {seams.SPLIT: between_the_votes}}, 1),
        ({"around": {seams.PASS: lambda _: fail_on(1)}}, 2),
        ({"around": {seams.PASS: on_leaving}}, 2),
    ],
    ids=["start", "entry", "between votes", "another seam", "leaving another seam"],
)
def test_a_failure_on_one_rank_turns_the_patch_off_on_all_at_the_same_call(parts, patched_calls):
    def work(module):
        early = [module.plan(0), module.plan(1)]
        module.other(0)
        return [*early, module.plan(2), module.plan(3)]

    results, outcomes = job(work, **parts)
    assert results == ([*range(patched_calls), *["stock"] * (4 - patched_calls)],) * 3
    assert all(outcome.state == "failed" and "our bug" in outcome.reason for outcome in outcomes)
    assert outcomes[2].reason.startswith("on rank 1, ValueError at")


@pytest.mark.parametrize("parts", [{"start": lambda _: fail_on(1)}, {"wraps": {seams.SPLIT: at_entry}}])
def test_every_rank_is_rescued_from_the_same_call_on(parts):
    fallback = {seams.SPLIT: lambda call: "fallback " + call.proceed()}
    results, _ = job(lambda module: [module.plan(1), module.plan(2)], fallback=fallback, **parts)
    assert results == (["fallback stock"] * 2,) * 3


@pytest.mark.parametrize("kind", ["wraps", "around"])
def test_an_error_after_the_commit_is_raised(kind):
    def late(call):
        with call.commit():
            fail_on(1)

    with pytest.raises(RankFailedError, match=r"(?s)rank 1 failed.*our bug"):
        job(lambda module: module.plan(0), **{"wraps": {}, kind: {seams.SPLIT: late}})


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_site_that_only_one_rank_cannot_patch_is_patched_on_none(culprit):
    def source():
        return SOURCE.replace("plan(x)", "plan(y)") if rank() == culprit else SOURCE

    results, outcomes = job(lambda module: module.plan(0), source=source)
    assert results == ("stock",) * 3
    assert "ranks differ in what they cannot patch" in outcomes[2].reason


def test_a_site_that_no_rank_can_patch_leaves_the_rest_on():
    around = {seams.PASS: lambda _: None}
    results, _ = job(
        lambda module: module.plan(5), source=lambda: SOURCE.replace("other(x)", "other(y)"), around=around
    )
    assert results == (5, 5, 5)


def test_a_vote_that_a_rank_comes_too_late_for_passes_on_none(monkeypatch):
    monkeypatch.setattr(votes, "LONGEST_WAIT", datetime.timedelta(seconds=0.2))

    def work(module):
        early = module.plan(0) if rank() else None
        dist.barrier()
        return early or module.plan(0)

    results, outcomes = job(work)
    assert results == ("stock",) * 3
    assert "could not finish a vote" in outcomes[0].reason


def test_ranks_that_vote_at_different_places_go_on_unpatched():
    wraps = dict.fromkeys((seams.SPLIT, seams.PASS), decide)
    results, outcomes = job(lambda module: (module.other if rank() else module.plan)(0), wraps=wraps)
    assert results == ("stock",) * 3
    assert outcomes[1].reason == "rank 0 voted at voting_toy:plan, but rank 1 at voting_toy:other"


def test_the_recorder_sees_a_mismatch_that_gloo_lets_pass_and_which_groups_are_used():
    def work():
        collectives.record()
        dist.init_process_group("gloo")
        used, _ = (dist.new_group(group_desc=name) for name in ("used", "idle"))
        dist.all_reduce(torch.ones(2), group=used)
        same = collectives.sequences()
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank() else dist.ReduceOp.SUM, group=used)
        return same, collectives.sequences(), collectives.used_groups()

    same, different, groups = zip(*fork_ranks(2, work), strict=True)
    assert collectives.mismatches(same) == []
    (mismatch,) = collectives.mismatches(different)
    assert "collective 1: rank 0 ran allreduce(2 torch.float32, RedOpType.SUM)" in mismatch
    assert groups == (["used 1 of ranks 0,1"],) * 2
