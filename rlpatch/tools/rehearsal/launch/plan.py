"""What one run of a rehearsal is to do. Each of its processes reads this from the environment."""

import functools
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "_RLPATCH_REHEARSAL"
QUICK_ENGINE = "transformers"
DEVICE_BYTES = 80 << 30
ONLY_COLOCATED = "--engine rehearses only engines that share the trainer's GPUs, since the others need NCCL"


@dataclass(frozen=True)
class Plan:
    """The options of one run, and its folders."""

    trainer: str
    command: list[str]  # Python's arguments
    folder: str = ""
    patched: bool = False
    steps: int = 2
    bf16: bool = False
    counts_memory: bool = True  # count the bytes of every tensor, which is slow
    headroom: float | None = None  # the patched run's device holds this many times stock's peak
    device_bytes: int = DEVICE_BYTES
    model: str | None = None  # a folder, in place of the launch's own model
    record_folder: str = ""  # for the patched run's record, which is otherwise in that run's folder
    hub_cache: str = ""
    python: str = ""  # the fork server's client
    ray_folder: str = ""  # Ray's temporary folder
    engine: str = QUICK_ENGINE
    is_alone: bool = False  # it trains on its own batches with its own gradients, and is compared with no other run
    has_bonus: bool = True  # added to each reward, so that even a random model gets a gradient
    only_shrink: bool = False  # stop once the config has been shrunk
    tries_resume: bool = False  # if the launch saves, it does so before its last step too
    resumed_steps: dict[str, int] | None = None  # in the resumed run: how many each optimizer took before the save

    @property
    def shared(self) -> Path:
        """Return the folder that both runs use, for the model, the data, and the stock run's batches and gradients."""
        return Path(self.folder, "shared")

    @property
    def own(self) -> Path:
        """Return this run's folder, `stock`, `patched` or `resumed`, or one such as `patched-alone`."""
        if self.resumed_steps is not None:
            return Path(self.folder, "resumed")
        return Path(self.folder, ("patched" if self.patched else "stock") + "-alone" * self.is_alone)

    @property
    def has_real_engine(self) -> bool:
        """Return whether vLLM or SGLang generates, and not the quick substitute."""
        return self.engine != QUICK_ENGINE

    @property
    def save_interval(self) -> int:
        """Return the most steps between the saves of a launch that saves."""
        return max(self.steps - 1, 1) if self.tries_resume else self.steps

    def as_variables(self) -> dict[str, str]:
        """Return the environment variable that carries this plan to the run's processes."""
        return {VARIABLE: json.dumps(asdict(self))}


@functools.cache
def current() -> Plan:
    """Return the plan of the run that this process belongs to."""
    return Plan(**json.loads(os.environ[VARIABLE]))


def is_rehearsing() -> bool:
    """Return whether this process belongs to a run of a rehearsal."""
    return VARIABLE in os.environ


def hub_cache() -> str:
    """Return the path of the user's Hugging Face cache, which a rehearsal only reads."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{cache}/huggingface")
    return os.path.abspath(os.path.expanduser(os.environ.get("HF_HUB_CACHE", f"{home}/hub")))
