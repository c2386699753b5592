"""A trainer's config while it is being shrunk. Every change goes into the journal."""

import copy
import hashlib
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from rlpatch.config.launch import flatten
from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan

# Names, and settings of the rollout engine that a rehearsal's does not depend on.
_WITHOUT_EFFECT = re.compile(
    r"(project|experiment|run)_name|epochs$(?<!ppo_epochs)|profil|engine_(init_)?kwargs|memory_utilization|enforce_eager"
    r"|chunked_prefill|max_num_(seqs|batched_tokens)|val_kwargs|eval_(sampling|batch)|to_keep|checkpointing_path"
)


class Settings:
    """A trainer's config under dotted keys, and the changes to make to it. Reading gives the launch's own values."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._given = flatten(values)
        self.changes: dict[str, object] = {}
        self.removed: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._given

    def __getitem__(self, key: str) -> Any:
        """Return the launch's value, or None if this release has no such key."""
        return copy.deepcopy(self._given.get(key))

    def ending(self, *ends: str) -> list[str]:
        """Return the keys that end with any of these suffixes."""
        return [key for key in self._given if key.endswith(ends)]

    def add(self, key: str, value: object) -> None:
        """Set a key, even one that the config lacks."""
        if self[key] != value:
            self.changes[key] = value
            journal.changed(key, self[key], value)

    def remove(self, key: str) -> None:
        """Remove a key from the config."""
        self.removed.append(key)
        journal.changed(key, self[key], None)

    def set(self, values: Mapping[str, object], prefix: str = "") -> None:
        """Set those of the keys, each under `prefix`, that the config has."""
        for key, value in values.items():
            if prefix + key in self:
                self.add(prefix + key, value)

    def lower(self, key: str, most: int) -> Any:
        """Cap an integer setting at `most`, and return the value that it then has."""
        if isinstance(self[key], int) and self[key] > most:
            self.add(key, most)
            return most
        return self[key]

    def finish(self) -> None:
        """Record a digest of the shrunk job, so that a sweep trains it once. Exit if the plan is only to shrink."""
        run = plan.current()
        kept = {key: value for key, value in (self._given | self.changes).items() if not _WITHOUT_EFFECT.search(key)}
        models = [file.read_text() for file in run.shared.glob("*/config.json")]
        text = json.dumps(
            [run.command[:2], run.bf16, run.steps, run.counts_memory, models, kept], sort_keys=True, default=str
        )
        journal.write("shrunk", digest=hashlib.sha256(text.replace(run.folder, "").encode()).hexdigest()[:16])
        if run.only_shrink:
            sys.exit()
