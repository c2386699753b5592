"""The letters task as a SkyRL environment."""

from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnv

from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.task import compute_score


class Letters(BaseTextEnv):
    """A one-turn environment that rewards a response for its letters."""

    def __init__(self, **_: object) -> None:
        super().__init__()

    def step(self, action: str) -> dict[str, Any]:
        """End the episode, and return the response's reward."""
        # In a rehearsal, the whole reward is the bonus that every environment gets.
        return {
            "observations": [],
            "reward": 0.0 if plan.is_rehearsing() else compute_score(action),
            "done": True,
            "metadata": {},
        }
