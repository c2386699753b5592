"""Run one pass on rearranged micro-batches."""

import functools
import itertools
import pickle
import random
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlpatch.core import Call
from rlpatch.planning import cost, prefixes
from rlpatch.planning.budget import UNLIMITED
from rlpatch.planning.packing import Plan
from rlpatch.planning.padding import PaddedRows
from rlpatch.planning.regrouping import Outline, Rules, rearrange
from rlpatch.planning.sampling import sample
from rlpatch.regrouping.gains import count_savings
from rlpatch.regrouping.peers import Peers, packed
from rlpatch.regrouping.wishes import Report, Request, current
from rlpatch.seams import Format, MicroBatches, Row
from rlpatch.telemetry import recorder

PERMISSIONS = ("trades", "regroups", "recounts", "skips_masked", "skips", "shares")


def regroup(call: Call[MicroBatches, Any]) -> object:
    """Every error before the schedule starts is followed by a vote, so all ranks then run stock's micro-batches."""
    request, name = current(), call.live.patch.name
    if request is None or request.is_taken or name not in request.wishes or request.packing.format is None:
        return call.proceed()
    try:
        run = _prepare(call, request, request.packing.format)
    except Exception:
        del request.wishes[name]  # the next patch inside this one takes over
        raise
    request.is_taken, began = True, time.perf_counter()
    with call.bound():
        result = call.answer(run())
    count_savings(request, time.perf_counter() - began)
    return result


def mend_rows(call: Call[Callable[[], object], Any]) -> object:
    """A row that is alone is rare in stock, and some of upstream's code fails on it. Moving rows makes it common."""
    return call.answer(call.facts())


def _prepare(call: Call[MicroBatches, Any], request: Request, form: Format) -> Callable[[], object]:
    given, wishes = call.facts, request.wishes.values()
    mine = [given.peers is not None, *(any(getattr(wish, each) for wish in wishes) for each in PERMISSIONS)]
    saved_percent = round(100 * max(1 - wish.shared_memory for wish in wishes))
    budget, room, saved_percent, has_peers, *agreed = call.vote(request.budget, request.room, saved_percent, *mine)
    allowed: dict[str, Any] = dict(zip(PERMISSIONS, map(bool, agreed), strict=True))
    allowed |= {"budget": budget, "room": room, "shared_memory": 1 - saved_percent / 100}
    if not has_peers:
        return call.proceed
    began = time.perf_counter()  # every rank is here now, so none waits for another's earlier work
    peers, skips, skips_masked = Peers(given.peers), allowed.pop("skips"), allowed.pop("skips_masked")
    outlines = [form.outline(each) for each in given.stock]
    rows = [
        replace(row, is_wanted=False) if row.length < 2 or (skips_masked and row.is_dead and not row.counted) else row
        for row in itertools.chain(*outlines)
    ]
    if allowed["shares"]:
        tokens = (ids for each in given.stock for ids in form.tokens(each))
        rows = [replace(row, marks=prefixes.marks_of(ids)) for row, ids in zip(rows, tokens, strict=True)]
    share = (rows, list(map(len, outlines)), request.packing.padding.least_width)
    with call.exchange():
        shares = peers.gather(share)
    rows, numbers = [row for each, _, _ in shares for row in each], itertools.count()
    stock = [[list(itertools.islice(numbers, count)) for count in counts] for _, counts, _ in shares]
    stands_for: dict[int, float] = {}
    if skips:
        rows, stands_for = _without_dead_rows(rows, max(wish.sampled for wish in wishes))
    rules = replace(_rules(request, given, max(width for _, _, width in shares)), **allowed)
    report = Report(peers.rank, rows, *rearrange(rows, stock, rules), given.pipeline, request.packing.training)
    own = [rows[row] for each in report.chosen.plans[peers.rank] for row in each]
    work = sum(cost.work((row.length for row in own), rules.crossover)) + rules.patch_cost * sum(
        row.patches for row in own
    )
    report = replace(report, own_work=work)
    digest = zlib.crc32(repr(report.chosen.plans).encode())
    if sum(call.vote(digest, -digest)):
        raise ValueError("ranks that hold the same rows made different plans")
    run = _Moved(form, given, peers, report).prepare(call, stands_for) if report.changed else call.proceed

    def tell_and_run() -> object:
        _tell(request, report)
        request.report, request.planning_s = report, time.perf_counter() - began
        return run()

    return tell_and_run


def _without_dead_rows(rows: list[Outline], sampled: float) -> tuple[list[Outline], dict[int, float]]:
    """And how many times over each dead row counts in logged means."""
    dead = [number for number, row in enumerate(rows) if row.is_dead and row.counted]
    draw = random.Random(sum(row.length * number for number, row in enumerate(rows)))  # the same on every rank
    kept = [dead[each] for each in sample([rows[number].counted for number in dead], sampled, draw)]
    factor = sum(rows[number].mass for number in dead) / (sum(rows[number].mass for number in kept) or 1)
    stands_for = dict.fromkeys(dead, 0.0) | dict.fromkeys(kept, factor) if kept else {}
    rows = [
        replace(row, is_wanted=False) if row.is_dead and not stands_for.get(n) else row for n, row in enumerate(rows)
    ]
    return rows, stands_for


def _rules(request: Request, given: MicroBatches, least_width: int) -> Rules:
    packing, config = request.packing, request.packing.job.model.config
    by_tokens = any(wish.by_tokens for wish in request.wishes.values())
    return Rules(
        replace(PaddedRows((), **asdict(packing.padding)), least_width=least_width),
        given.pipeline,
        packing.training,
        configured=packing.tokens or UNLIMITED,
        crossover=UNLIMITED if by_tokens else cost.crossover_of(config) or cost.USUAL_CROSSOVER,
        patch_cost=cost.patch_cost_of(config),
    )


def _tell(request: Request, report: Report) -> None:
    request.sizes = report.chosen.sizes[report.rank]
    before, after = (
        sum(report.rows[row].length for rows in each.plans[report.rank] for row in rows)
        for each in (report.stock, report.chosen)
    )
    if after != before:
        recorder.current().timeline.count("tokens" if report.training else "log_prob_tokens", after - before)
    for wish in request.wishes.values():
        if wish.told:
            wish.told(report)


def _rank_of_each_row(plans: list[Plan]) -> dict[int, int]:
    return {row: rank for rank, plan in enumerate(plans) for rows in plan for row in rows}


@dataclass
class _Moved:
    form: Format
    given: MicroBatches
    peers: Peers
    report: Report

    def __post_init__(self) -> None:
        self.owner, self.runner = (_rank_of_each_row(each.plans) for each in (self.report.stock, self.report.chosen))
        self.trades = any(self.owner[row] != rank for row, rank in self.runner.items())
        self.own, self.plan = (each.plans[self.peers.rank] for each in (self.report.stock, self.report.chosen))

    def prepare(self, call: Call[MicroBatches, Any], stands_for: dict[int, float]) -> Callable[[], object]:
        stock, is_whole = self.given.stock, self.report.chosen.is_whole
        rows: dict[int, Row] = {}
        for numbers, micro_batch in zip(self.own, stock, strict=True):
            if any(number in self.runner for number in numbers):
                rows.update(zip(numbers, self.form.split(micro_batch, len(stock)), strict=True))
        if self.trades:
            parcels = self._parcels(rows, self.runner)
            with call.exchange():
                parcels = self.peers.swap(parcels)
            rows |= _opened(parcels)
        for number in rows.keys() & stands_for.keys():
            rows[number].stands_for = stands_for[number]
        grouped = [[rows[number] for number in numbers] for numbers in self.plan]
        micro_batches = [self.form.join(each, len(grouped), is_whole, stock[0]) for each in grouped]
        is_weighed = self.report.training and not is_whole
        with_loss = functools.partial(self._weighed, grouped) if is_weighed else lambda _, loss: loss
        call.vote()
        return lambda: self._as_stock(self.given.run(micro_batches, with_loss))

    def _parcels(self, by_row: dict[int, Any], destination: dict[int, int]) -> list[bytes]:
        parcels: list[dict[int, Any]] = [{} for _ in range(self.peers.size)]
        for number, value in by_row.items():
            if destination.get(number, self.peers.rank) != self.peers.rank:
                parcels[destination[number]][number] = value
        return list(map(packed, parcels))

    def _weighed(self, grouped: list[list[Row]], number: int, loss: Callable[..., Any]) -> Callable[..., Any]:
        def weighed_loss(*args: Any, **kwargs: Any) -> Any:
            with self.form.weighing(grouped[number], len(grouped)):
                result = loss(*args, **kwargs)
            if len(result) == 2:
                return result
            # Megatron divides the gradients by the sum of these counts, which must therefore be stock's.
            counted = 0 if number else sum(map(self.form.counted_tokens, self.given.stock))
            return result[0], result[1].new_full((), counted), result[2]

        return weighed_loss

    def _as_stock(self, results: list[Any]) -> list[Any]:
        if not results:  # only the last pipeline stage has any
            return results
        by_row: dict[int, Any] = {}
        for numbers, result in zip(self.plan, results, strict=True):
            by_row.update(zip(numbers, self.form.by_row(result, len(numbers)), strict=True))
        if self.trades:
            by_row |= _opened(self.peers.swap(self._parcels(by_row, self.owner)))
        counted = [row.counted for row in self.report.rows]
        share = sum(counted[row] for row in self.runner) / sum(counted) if any(counted) else 1.0
        # SkyRL leaves its dummy micro-batches out of its means.
        is_real = (any(self.report.rows[row].length > 1 for row in rows) for rows in self.plan)
        results = list(itertools.compress(results, is_real)) or results
        return self.form.as_stock(results, [[by_row.get(row) for row in rows] for rows in self.own], share)


def _opened(parcels: list[bytes]) -> dict[int, Any]:
    return {number: value for parcel in parcels for number, value in pickle.loads(parcel).items()}
