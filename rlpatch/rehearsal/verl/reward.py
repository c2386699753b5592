"""The reward function of a rehearsal: the launch's own, plus a bonus. verl loads this file by its path."""

import asyncio
import functools
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlpatch.rehearsal import journal
from rlpatch.rehearsal.launch import plan
from rlpatch.rehearsal.shrink.data import bonus


@functools.cache
def _settings() -> dict[str, Any]:
    return dict(json.loads((plan.current().shared / "reward.json").read_text()))


@functools.cache
def _own() -> Any:
    from verl.utils.import_utils import load_extern_type
    from verl.utils.reward_score import default_compute_score

    if not _settings()["scores"]:
        return lambda **_: 0.0
    return load_extern_type(_settings()["path"], _settings()["name"]) if _settings()["path"] else default_compute_score


def compute_score(**arguments: Any) -> Any:
    if "solution_strs" in arguments:  # verl's batch reward manager
        pairs = zip(arguments["solution_strs"], arguments["ground_truths"], strict=True)
        scores = _score(arguments) or [0.0] * len(arguments["solution_strs"])
        return [_with_bonus(score, *pair) for score, pair in zip(scores, pairs, strict=True)]
    return _with_bonus(_score(arguments) or 0.0, arguments["solution_str"], arguments["ground_truth"])


def _score(arguments: dict[str, Any]) -> Any:
    try:
        score = _own()(**arguments)
        if inspect.iscoroutine(score):
            with ThreadPoolExecutor(1) as thread:  # this one may have a loop running
                return thread.submit(asyncio.run, score).result()
        return score
    except Exception as error:
        if "a rehearsal reaches no network" not in f"{error} {error.__context__}":
            raise
        journal.left_out("The reward function needs the network, so only the bonus is scored.")
        return None


def _with_bonus(score: Any, response: str, answer: object) -> dict[str, Any]:
    figures = dict(score) if isinstance(score, dict) else {"score": score}
    figures["score"] = float(figures["score"]) + bonus(response, answer)
    # Groups are dropped where this figure is the same for all their samples.
    return figures | ({_settings()["filter"]: figures["score"]} if _settings()["filter"] else {})
