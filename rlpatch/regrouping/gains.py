"""Estimate what each patch took off a pass, from its measured time and the modelled work of both arrangements."""

from rlpatch.planning import cost, prefixes
from rlpatch.planning.regrouping import Arrangement
from rlpatch.regrouping.wishes import Request
from rlpatch.telemetry import recorder, savings


def _imbalance(arrangement: Arrangement) -> float:
    loads = arrangement.loads()
    return max(loads) * len(loads) / sum(loads)


def count_savings(request: Request, seconds: float) -> None:
    """Each patch in turn is taken away from what the last one left, so that nothing is counted twice."""
    if (report := request.report) is None:
        return
    stock, chosen = report.stock, report.chosen
    shared = min(prefixes.SAVED_WORK * request.shared_tokens, prefixes.SAVED_WORK * report.own_work)
    factors = {
        "prefix": report.own_work / (report.own_work - shared),
        "balance": _imbalance(stock) / _imbalance(chosen) if "balance" in request.wishes else 1.0,
        "skip": stock.unshared / chosen.unshared if "skip" in request.wishes else 1.0,
    }
    saved, without = {}, seconds
    for name, factor in factors.items():
        saved[name], without = without * (factor - 1), without * factor
    if "pack" in request.wishes and not any(name != "balance" and factor > 1 for name, factor in factors.items()):
        fewer = len(stock.plans[0]) - len(chosen.plans[0])
        saved["pack"] = seconds * fewer * cost.PER_MICRO_BATCH / chosen.duration(report.pipeline)
    saved[savings.OWN] = -request.planning_s
    for name, amount in (saved | {savings.STOCK_TRAINING: without * report.training}).items():
        if amount:
            recorder.current().timeline.count(savings.count_name(name), round(1e6 * amount))
