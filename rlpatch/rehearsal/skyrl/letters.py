"""The letters task as a SkyRL environment."""

from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnv

from rlpatch.rehearsal.task import compute_score


class Letters(BaseTextEnv):
    def __init__(self, **_: object) -> None:
        super().__init__()

    def step(self, action: str) -> dict[str, Any]:
        return {"observations": [], "reward": compute_score(action), "done": True, "metadata": {}}
