"""Write the tables of keys and defaults that `rlpatch check` uses where no trainer is installed.

Usage: python scripts/release_tables.py FOLDER...
Each folder holds one release, as pip installed it. A trainer's table is rewritten whole, so name all of its releases.
"""

import importlib.metadata
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from rlpatch.config.launch import UNKNOWN
from rlpatch.tools.check.releases import sources, tables

ENGINES = {"verl": ("dp", "megatron", "mindspeed", "torchtitan", "veomni"), "skyrl": ("dp",)}
# No rule reads the defaults of these, so only their names are kept.
UNREAD = re.compile(r"profile|^reward|distillation|transfer_queue|\.(optim|qat|veomni|torchtitan|mindspeed)\.|_target_")
CHOICES = re.compile(r"[._](strategy|name|mode|backend|estimator|impl|device|type|ckpt_path|default_local_dir|rs)$")
READ = ("trainer.policy.model.path", "reward.custom_reward_function.name", "reward.reward_manager.name")
READ += ("distillation.enabled",)


def is_needed(key, value):
    """Return whether a rule may read this default, so that the table must store its value."""
    if value is UNKNOWN or key in READ or value == {}:
        return value is not UNKNOWN
    if isinstance(value, str) and value.startswith("${"):
        return not UNREAD.search(key) or "{}" in value
    return not UNREAD.search(key) and (value is None or isinstance(value, int | float) or bool(CHOICES.search(key)))


def table(trainer, folders):
    """Return a trainer's table as JSON, with the keys grouped by the releases and engines that share them."""
    holders = defaultdict(list)
    for version, folder in sorted(folders.items()):
        for engine in ENGINES[trainer]:
            for key, value in (sources.READERS[trainer](folder / trainer, engine) or {}).items():
                holders[key, json.dumps(value) if is_needed(key, value) else ""].append((version, engine))
    groups = defaultdict(lambda: {"defaults": {}, "keys": defaultdict(list)})
    for (key, value), releases in sorted(holders.items()):
        section, _, name = key.rpartition(".")
        if value:
            groups[tuple(releases)]["defaults"][key] = json.loads(value)
        else:
            groups[tuple(releases)]["keys"][section].append(name)
    return "[\n" + ",\n".join(json.dumps({"releases": group} | groups[group]) for group in sorted(groups)) + "\n]\n"


if __name__ == "__main__":
    for trainer in ENGINES:
        distributions = importlib.metadata.distributions(name=trainer, path=sys.argv[1:])
        if folders := {package.version: Path(package.locate_file("")) for package in distributions}:
            Path(tables.__file__).with_name(f"{trainer}.json").write_text(table(trainer, folders))
            print(trainer, *sorted(folders))
