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

from rlpatch.check.releases import sources, tables

ENGINES = {"verl": ("dp", "megatron", "mindspeed", "torchtitan", "veomni"), "skyrl": ("dp",)}
# No rule reads the defaults of these, so only their names are kept.
UNREAD = re.compile(r"profile|^reward|distillation|transfer_queue|\.(optim|qat|veomni|torchtitan|mindspeed)\.|_target_")
CHOICES = re.compile(r"\.(strategy|name|mode|backend|adv_estimator|advantage_estimator|use_legacy_worker_impl|device)$")
READ = ("trainer.policy.model.path", "reward.custom_reward_function.name", "reward.reward_manager.name")


def spelled(key, value):
    name = key.rpartition(".")[2]
    if key in READ:
        return f"{name}={value}"
    if value == {}:
        return f"{name}={{}}"
    if isinstance(value, str) and value.startswith("${") and (not UNREAD.search(key) or "{}" in value):
        return f"{name}={value.replace(' ', '')}"
    if UNREAD.search(key) or not (value is None or isinstance(value, int | float) or CHOICES.search(key)):
        return name
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def table(trainer, folders):
    holders = defaultdict(list)
    for version, folder in sorted(folders.items()):
        for engine in ENGINES[trainer]:
            for key, value in (sources.READERS[trainer](folder / trainer, engine) or {}).items():
                holders[key.rpartition(".")[0] or ".", spelled(key, value)].append(f"{version}/{engine}")
    groups = defaultdict(lambda: defaultdict(list))
    for (section, word), variants in sorted(holders.items()):
        groups[" ".join(variants)][section].append(word)
    return "".join(
        f"@ {variants}\n" + "".join(f"{section} {' '.join(words)}\n" for section, words in sections.items())
        for variants, sections in sorted(groups.items())
    )


if __name__ == "__main__":
    for trainer in ENGINES:
        found = importlib.metadata.distributions(name=trainer, path=sys.argv[1:])
        if folders := {each.version: Path(each.locate_file("")) for each in found}:
            Path(tables.__file__).with_name(f"{trainer}.txt").write_text(table(trainer, folders))
            print(trainer, *sorted(folders))
