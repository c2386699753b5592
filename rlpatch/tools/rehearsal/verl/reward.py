"""The reward function of a rehearsal: the launch's own, plus a bonus."""

import asyncio
import functools
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink.data import bonus


@functools.cache
def _settings(role: str) -> dict[str, Any]:
    return dict(json.loads((plan.current().shared / f"{role}.json").read_text()))


@functools.cache
def _launch_reward(role: str) -> Any:
    """Return the launch's reward function, or one that gives 0 if it cannot be used here."""
    from verl.utils.import_utils import load_extern_type
    from verl.utils.reward_score import default_compute_score

    settings = _settings(role)
    if not settings["scores"]:
        return lambda **_: 0.0
    return load_extern_type(settings["path"], settings["name"]) if settings["path"] else default_compute_score


def compute_score(**arguments: Any) -> Any:
    """Return the reward of `reward.custom_reward_function`, or of verl's default, plus the bonus."""
    return _reward("compute_score", arguments)


def compute_score_by_old_key(**arguments: Any) -> Any:
    """Return the reward of the top-level `custom_reward_function`, plus the bonus."""
    return _reward("compute_score_by_old_key", arguments)


def _reward(role: str, arguments: dict[str, Any]) -> Any:
    scores, metric = _score(role, arguments), _settings(role)["filter"]
    if "solution_strs" not in arguments:
        return _with_bonus(scores or 0.0, arguments["solution_str"], arguments["ground_truth"], metric)
    responses = arguments["solution_strs"]  # verl's batch reward manager
    samples = zip(scores or [0.0] * len(responses), responses, arguments["ground_truths"], strict=True)
    return [_with_bonus(score, response, answer, metric) for score, response, answer in samples]


def _score(role: str, arguments: dict[str, Any]) -> Any:
    """Call the launch's reward function, and return its result, or None if it needs the network."""
    try:
        score = _launch_reward(role)(**arguments)
        if inspect.iscoroutine(score):
            with ThreadPoolExecutor(1) as thread:  # this one may have a loop running
                return thread.submit(asyncio.run, score).result()
        return score
    except Exception as error:
        if "a rehearsal reaches no network" not in f"{error} {error.__context__}":
            # verl may swallow it, and stop later for want of rollouts.
            journal.write("error", text=f"Its reward function raised {type(error).__name__}: {error}")
            raise
        journal.left_out("The reward function needs the network, so only the bonus is scored.")
        return None


def _with_bonus(score: Any, response: str, answer: object, metric: str | None) -> dict[str, Any]:
    reward = dict(score) if isinstance(score, dict) else {"score": score}
    reward["score"] = float(reward["score"]) + bonus(response, answer)
    if metric:  # verl drops a group whose samples all have the same value of this
        reward[metric] = reward["score"]
    return reward
