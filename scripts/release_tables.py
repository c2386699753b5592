"""Write the tables that `rlpatch check` has of each release: its keys and defaults, and the keys that it never reads.

Usage: python scripts/release_tables.py FOLDER...
Each folder holds one release, as pip installed it. A trainer's table is rewritten whole, so name all of its releases.
"""

import ast
import importlib.metadata
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from rlpatch.config.launch import UNKNOWN
from rlpatch.tools.check.releases import flow, sources, tables

ENGINES = {"verl": ("dp", "megatron", "mindspeed", "torchtitan", "veomni"), "skyrl": ("dp",)}
# No rule reads the defaults of these, so only their names are kept.
UNUSED = re.compile(r"profile|^reward|distillation|transfer_queue|\.(qat|veomni|torchtitan|mindspeed)\.|_target_")
CHOICES = re.compile(r"[._](strategy|name|mode|backend|estimator|impl|device|type|ckpt_path|default_local_dir|rs)$")
READ = ("trainer.policy.model.path", "reward.custom_reward_function.name", "reward.reward_manager.name")
READ += ("distillation.enabled",)
READ += tuple(f"{role}.checkpoint.save_contents" for role in ("actor_rollout_ref.actor", "critic"))

# The sections that build the optimizer and the model, by backend. Their keys are followed through the source.
ACTOR, POLICY = "actor_rollout_ref.actor", "trainer.policy"
OPTIMIZERS = {"verl": (f"{ACTOR}.optim", "critic.optim"), "skyrl": (f"{POLICY}.optimizer_config",)}
MODELS = {
    "verl": (ACTOR, "actor_rollout_ref.ref", "actor_rollout_ref.model"),
    "skyrl": (POLICY, f"{POLICY}.model", f"{POLICY}.model.lora"),
}
ENGINE_OF = {"megatron": "megatron", "fsdp": "dp"}
BACKENDS = {
    "verl": {"megatron": f"{ACTOR}.megatron", "fsdp": f"{ACTOR}.fsdp_config"},
    "skyrl": {"megatron": f"{POLICY}.megatron_config", "fsdp": f"{POLICY}.fsdp_config"},
}


def is_needed(key, value):
    """Return whether a rule may read this default, so that the table must store its value."""
    if value is UNKNOWN or key in READ or value == {}:
        return value is not UNKNOWN
    if isinstance(value, str) and value.startswith("${"):
        return not UNUSED.search(key) or "{}" in value
    return not UNUSED.search(key) and (value is None or isinstance(value, int | float) or bool(CHOICES.search(key)))


def names_in(section, keys):
    """Return the names of the keys and sections that lie directly in a section."""
    names = {key.removeprefix(f"{section}.").partition(".")[0] for key in keys if key.startswith(f"{section}.")}
    return names - {"_target_"}


def unread_keys(trainer, package, backend, all_keys):
    """Return the keys that a backend never reads, and the optimizer's keys that it reads only under some switches.

    A launch can add a key with `+`, so the other backend's are tried too, and for the optimizer all of `all_keys`.
    """
    configs = {name: sources.READERS[trainer](package, engine) for name, engine in ENGINE_OF.items()}
    defaults, release_keys = configs[backend], {key for config in configs.values() for key in config}
    own = (*OPTIMIZERS[trainer], *MODELS[trainer], BACKENDS[trainer][backend])
    sections = {section: section.rpartition(".")[2] for section in own}
    targets = [(str(defaults.get(f"{path}._target_")).rpartition(".")[2], name) for path, name in sections.items()]
    files = sources.files_of(package, backend)
    read = flow.settings_read((ast.parse(file.read_bytes()) for file in files), sections.values(), targets)
    referred_to = set(re.findall(r"[\w.]+", " ".join(str(value) for value in defaults.values() if "${" in str(value))))
    unread = {}
    for section, short_name in sections.items():
        is_optimizer = section in OPTIMIZERS[trainer]
        for name in sorted(names_in(section, all_keys if is_optimizer else release_keys)):
            switches = read.get((short_name, name))
            if f"{section}.{name}" not in referred_to and (switches is None or (switches and is_optimizer)):
                unread[f"{section}.{name}"] = sorted(f"{section}.{switch}" for switch in switches or ())
    return unread


def unread_row(trainer, package, backend, all_keys):
    """Return a backend's unread keys, and how often the source names each, by which a fork that reads one is told."""
    keys = unread_keys(trainer, package, backend, all_keys)
    names = sorted({key.rpartition(".")[2] for key in keys})
    return {"keys": keys, "mentions": {name: sources.mentions(package, backend, name) for name in names}}


def unread_table(trainer, folders):
    """Return the keys that are not read, as one row for each release and backend."""
    packages = {version: folder / trainer for version, folder in sorted(folders.items())}
    configs = (sources.READERS[trainer](path, engine) for path in packages.values() for engine in ENGINE_OF.values())
    all_keys = {key for defaults in configs for key in defaults}
    return [
        {"release": version, "backend": backend} | unread_row(trainer, package, backend, all_keys)
        for version, package in packages.items()
        for backend in BACKENDS[trainer]
    ]


def as_lines(rows):
    """Return a list as JSON, with one item on each line."""
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"


def table(trainer, folders, unread):
    """Return a trainer's table as JSON, with the keys grouped by the releases and engines that share them.

    The defaults of the keys in `unread` are kept, so that a launch which only repeats one draws no finding.
    """
    never_read = {key for row in unread for key in row["keys"]}
    holders = defaultdict(list)
    for version, folder in sorted(folders.items()):
        for engine in ENGINES[trainer]:
            for key, value in (sources.READERS[trainer](folder / trainer, engine) or {}).items():
                is_kept = is_needed(key, value) or (key in never_read and value is not UNKNOWN)
                holders[key, json.dumps(value) if is_kept else ""].append((version, engine))
    groups = defaultdict(lambda: {"defaults": {}, "keys": defaultdict(list)})
    for (key, value), releases in sorted(holders.items()):
        section, _, name = key.rpartition(".")
        if value:
            groups[tuple(releases)]["defaults"][key] = json.loads(value)
        else:
            groups[tuple(releases)]["keys"][section].append(name)
    return as_lines({"releases": group} | groups[group] for group in sorted(groups))


if __name__ == "__main__":
    for trainer in ENGINES:
        distributions = importlib.metadata.distributions(name=trainer, path=sys.argv[1:])
        if folders := {package.version: Path(package.locate_file("")) for package in distributions}:
            unread, place = unread_table(trainer, folders), Path(tables.__file__).parent
            (place / f"{trainer}_unread.json").write_text(as_lines(unread))
            (place / f"{trainer}.json").write_text(table(trainer, folders, unread))
            print(trainer, *sorted(folders))
