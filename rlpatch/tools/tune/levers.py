"""The engine settings that are worth a trial, given what bound generation. Each lever lists its boldest one first."""

from typing import Any

from rlpatch.config.engine import MOST_MEMORY_SHARE, USUAL_SAMPLE_LIMIT, Engine
from rlpatch.telemetry.generation.figures import Figures
from rlpatch.tools.tune.trials import Changes

LEAST_SHARE = 0.05  # of generation's time, in which samples queue for one reason
MOST_BATCHED_TOKENS = 65_536
WITHOUT_STATISTICS = {"cache_share": 1.0, "sample_limit_share": 1.0, "batched_tokens_share": 1.0}


def graphs(engine: Engine) -> list[Changes]:
    """Return the settings that turn CUDA graphs on, if they are off."""
    return [{engine.keys["eager"]: False}] if engine.values["eager"] else []


def more_room(engine: Engine, changes: Changes, figures: Figures) -> dict[str, list[Changes]]:
    """Return the levers that would shorten the queue of a trial with these changes, the longest queue's first."""
    values: dict[str, Any] = {name: changes.get(key, engine.values[name]) for name, key in engine.keys.items()}
    figures = figures or WITHOUT_STATISTICS
    samples = figures.get("samples_max", USUAL_SAMPLE_LIMIT)
    unsized: Changes = dict.fromkeys(engine.cache_size_keys)
    levers: dict[str, tuple[str, list[Changes]]] = {
        "sample_limit": ("sample_limit", _sample_limits(engine, values["sample_limit"], samples)),
        "cache_size": ("cache", [unsized] if unsized else []),
        "memory_share": ("cache", _memory_shares(engine, values["memory_share"])),
        "batched_tokens": ("batched_tokens", _batched_tokens(engine, values.get("batched_tokens"))),
    }
    shares = {name: figures[f"{bound}_share"] for name, (bound, _) in levers.items()}
    by_share = sorted(levers, key=lambda name: -shares[name])
    return {name: levers[name][1] for name in by_share if shares[name] >= LEAST_SHARE}


def _sample_limits(engine: Engine, limit: int | None, samples: float) -> list[Changes]:
    if not limit:
        return []
    enough = engine.limit_for(samples)
    halfway = engine.limit_for((limit * enough) ** 0.5)
    return [engine.with_sample_limit(higher) for higher in dict.fromkeys((enough, halfway)) if higher > limit]


def _memory_shares(engine: Engine, share: float) -> list[Changes]:
    if engine.holds_memory_in_training:  # a few steps cannot show that later, longer updates would fit beside it
        return []
    shares = (MOST_MEMORY_SHARE, round((share + MOST_MEMORY_SHARE) / 2, 2))
    return [{engine.keys["memory_share"]: higher} for higher in shares if higher > share + 0.02]


def _batched_tokens(engine: Engine, tokens: int | None) -> list[Changes]:
    if not tokens:
        return []
    limits = dict.fromkeys(min(max(times * tokens, least), MOST_BATCHED_TOKENS) for times, least in ((4, 8192), (2, 0)))
    return [{engine.keys["batched_tokens"]: higher} for higher in limits if higher > tokens]
