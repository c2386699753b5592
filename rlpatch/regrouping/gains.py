"""Estimate what each patch took off a pass, from its measured time and the modelled work of both arrangements."""

from statistics import fmean

from rlpatch.planning import cost, prefixes
from rlpatch.regrouping.wishes import Request
from rlpatch.telemetry import recorder, savings


def _slowest_over_mean(loads: list[float]) -> float:
    return max(loads) / fmean(loads)


def count_savings(request: Request, seconds: float) -> None:
    """Each patch in turn is taken away from what the last one left, so that nothing is counted twice."""
    if (report := request.report) is None:
        return
    stock, chosen = report.stock, report.chosen
    stock_loads, loads = (list(map(sum, each.times())) for each in (stock, chosen))
    computed = report.own_work - prefixes.SAVED_WORK * min(request.shared_tokens, report.own_work)
    kept, count, stocks = chosen.unshared / stock.unshared, len(chosen.plans[0]), len(stock.plans[0])
    # A micro-batch has a cost of its own, which shrinks only with their number.
    count_unshared = min(max(count, kept * stocks), count * report.own_work / computed)
    unshared = report.own_work + cost.PER_MICRO_BATCH * count_unshared
    with_dead_rows = report.own_work / kept + cost.PER_MICRO_BATCH * min(count_unshared / kept, stocks)
    factors = {
        "prefix": unshared / (computed + cost.PER_MICRO_BATCH * count),
        "balance": _slowest_over_mean(stock_loads) / _slowest_over_mean(loads) if "balance" in request.wishes else 1.0,
        "skip": max(with_dead_rows / unshared, 1.0) if "skip" in request.wishes else 1.0,
    }
    saved, without = {}, seconds
    for name, factor in factors.items():
        saved[name], without = without * (factor - 1), without * factor
    saved[savings.OWN] = -request.planning_s
    work = without * stock.unshared / (stock.unshared + cost.PER_MICRO_BATCH * stocks * len(stock.plans))
    times = {savings.STOCK_TRAINING: without, savings.TRAINING_WORK: work}
    for name, amount in (saved | (times if report.training else {savings.LOG_PROB_WORK: work})).items():
        if amount:
            recorder.current().timeline.count(savings.count_name(name), round(1e6 * amount))
    ahead = seconds * (1 - loads[report.rank] / max(loads))
    recorder.current().timeline.count(savings.count_name(savings.AHEAD), round(1e6 * ahead))
