"""Rules on keys and values that verl or SkyRL rejects, or accepts and never reads."""

import difflib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from rlpatch.config.launch import HOLE, UNKNOWN, Finding, Form, Severity, sections_of
from rlpatch.job import Job
from rlpatch.tools.check.releases import tables
from rlpatch.tools.check.wording import first_few
from rlpatch.trainers.verl.job import VerlJob

_HYDRA = "https://hydra.cc/docs/advanced/override_grammar/basic/"
_SKYRL = "skyrl/train/config/config.py, from_cli_overrides"
# Taken by the launcher, before the config is built.
_LAUNCHERS = re.compile(r"hydra[./]|.*[@/]|trainer\.(use_sample_packing|override_entrypoint)$|.*\.async_engine$")
_ENGINES = {"megatron": "Megatron", "dp": "FSDP"}
MOST_KEYS = 60  # each search for the nearest key takes a while
KEYS_OF_A_FORK = 3
NO_TYPO = 9  # a distance that is beyond any typo


def misfits(job: Job) -> list[str]:
    """Return the keys that the job's release would not take as they are given."""
    if job.launch.trainer not in ("verl", "skyrl"):
        return []
    return [*_unknown(job), *_added_twice(job)] if job.defaults else list(job.launch.settings)


def _unknown(job: Job) -> Iterator[str]:
    """Yield the keys that the release does not have, and that the launch does not add with `+`."""
    settings, sections = job.launch.settings, {section for key in job.defaults for section in sections_of(key)}
    for key, setting in settings.items():
        if key in job.defaults or key in sections or _LAUNCHERS.match(key) or setting.prefix in ("+", "++", "~"):
            continue
        # A section that is a reference, or that SkyRL types as a dict, takes any key.
        holder = next((job.defaults[section] for section in sections_of(key) if section in job.defaults), False)
        is_open = holder is UNKNOWN or isinstance(holder, str | list) or holder is None
        added = any(settings[section].prefix != "" for section in sections_of(key) if section in settings)
        if not (is_open or added or (holder == {} and (job.launch.trainer == "skyrl" or setting.prefix is None))):
            yield key


def _added_twice(job: Job) -> Iterator[str]:
    """Yield the keys that the launch adds with `+`, though the release already has them."""
    for key, setting in job.launch.settings.items():
        default = job.defaults.get(key)
        has_value = default not in (None, UNKNOWN, "???") and "${" not in str(default)
        if setting.prefix == "+" and has_value and setting.value is not UNKNOWN:
            yield key


def _is_typo(job: Job, key: str) -> bool:
    return bool((nearest := _nearest(job, key)) and _typo_distance(key, nearest) <= 2)


def _foreign(job: Job) -> list[str]:
    """Return the keys that no supported release has, and that are not typos either."""
    unknown = (key for key in _unknown(job) if not tables.releases_with(job.release.trainer, key))
    return [key for key in itertools.islice(unknown, MOST_KEYS) if not _is_typo(job, key)]


def looks_like_a_fork(job: Job) -> bool:
    """Return whether the launch has enough foreign keys to be for a fork.

    Nobody mistypes several keys beyond recognition. A release that was pinned, or whose checkout holds the file, is
    taken at its word.
    """
    if job.launch.form is Form.RESOLVED or not job.defaults or job.release.origin not in ("installed", "assumed"):
        return False
    return len(_foreign(job)) >= (1 if job.launch.installs_own else KEYS_OF_A_FORK)


def unknown_keys(job: Job) -> Iterator[Finding]:
    """Flag keys that the release or the backend does not have, and added keys that look like typos of real ones."""
    if job.launch.form is Form.RESOLVED or not job.defaults or job.release.keys_from or job.launch.is_old_skyrl:
        return
    rejected = list(_unknown(job))
    if looks_like_a_fork(job):
        foreign = _foreign(job)
        listed = first_few(foreign, 3)
        message = f"No release that rlpatch knows has {listed}, so this looks like a fork or an older release."
        fix = "Run `rlpatch check` where that trainer is installed, or inside its checkout, to check them."
        yield Finding("unknown-key", "warning", tuple(foreign), message, fix, _HYDRA)
        typos = (key for key in rejected[:MOST_KEYS] if _is_typo(job, key))
        yield from (replace(finding, severity="warning") for key in typos for finding in _unknown_key(job, key))
        return
    if isinstance(job, VerlJob):
        for engine in _ENGINES:
            engine_keys = tuple(key for key in rejected if key in (job.release.defaults(engine) or {}))
            rejected = [key for key in rejected if key not in engine_keys]
            if engine_keys and job.stock:
                yield _other_backend(job, engine_keys, engine)
    for key in rejected[:MOST_KEYS]:
        yield from _unknown_key(job, key)
    settings = job.launch.settings
    added = [key for key in settings if settings[key].prefix in ("+", "++") and key not in job.defaults]
    for key in added[:MOST_KEYS]:
        if tables.releases_with(job.release.trainer, key):
            continue
        if (real := _nearest(job, key)) and _typo_distance(key, real) < 2:
            message = f"{key} looks like a misspelling of {real}, which keeps its default."
            yield Finding("unknown-key", "warning", (key,), message, f"Write {real}, with no +.", _HYDRA)


def _other_backend(job: VerlJob, keys: tuple[str, ...], engine: str) -> Finding:
    """Return one finding for all the keys that belong to `engine`, a backend that the job does not use."""
    # An argument that could not be read may choose that backend, and a config file may have any key.
    on_command_line = all(job.launch.settings[key].prefix is not None for key in keys)
    certain = job.release.exact and on_command_line and not (job.launch.incomplete or job.model_engine_unknown)
    certain = certain and (job.launch.form is Form.COMMAND or engine == "dp")
    which = f"{first_few(keys, 1)} {'are' if keys[1:] else 'is'}"
    outcome = "Hydra stops the job at start" if on_command_line else "the job stops, or never reads that"
    switch = f"To train on Megatron, add {job.megatron_switch}. Otherwise remove" if engine == "megatron" else "Remove"
    return Finding(
        "unknown-key",
        "error" if certain else "warning",
        keys,
        f"{which} only in the config for {_ENGINES[engine]}, which this job does not use, so {outcome}.",
        f"{switch} {'them' if keys[1:] else 'it'}.",
        _HYDRA,
    )


def _unknown_key(job: Job, key: str) -> Iterator[Finding]:
    """Yield the finding for one unknown key, unless it may be meant for the user's own code."""
    is_verl, nearest = job.launch.trainer == "verl", _nearest(job, key)
    elsewhere = [str(version) for version in tables.releases_with(job.release.trainer, key)]
    if elsewhere and str(nearest).rpartition(".")[2] != key.rpartition(".")[2]:
        nearest = None  # it is spelt right, so a key of another name is another setting
    distance = _typo_distance(key, nearest) if nearest and not elsewhere else NO_TYPO
    in_file = is_verl and job.launch.settings[key].prefix is None  # where Hydra takes any key
    may_be_users = in_file or not job.stock  # the user's own code may read it
    if may_be_users and distance > 2:
        return
    plain_typo = distance == 1 and not (may_be_users and key.rstrip("s") == str(nearest).rstrip("s"))
    certain = plain_typo or (
        job.release.exact and not may_be_users and not (isinstance(job, VerlJob) and job.model_engine_unknown)
    )
    stops = "Hydra stops the job at start" if is_verl else "the job stops at start"
    outcome = f"{nearest} keeps its default, or the job stops on the key" if in_file else stops
    message = f"{job.release} has no key {key}, so {outcome}."
    fix = f"Did you mean {nearest}?" if nearest else "Remove it."
    if elsewhere and str(job.release.version) not in elsewhere:
        message += f" It is a key of {', '.join(elsewhere)}."
        fix += f" If the job runs on another release, say so: --trainer {job.release.trainer}=={elsewhere[-1]}."
    elif is_verl and not in_file and distance > 2:
        fix += " To add a key of your own, put + before it."
    if not certain:
        message += " Your release or fork may have it."
    yield Finding("unknown-key", "error" if certain else "warning", (key,), message, fix, _HYDRA if is_verl else _SKYRL)


def _nearest(job: Job, key: str) -> str | None:
    """Return the key that was probably meant: a close spelling, the same name elsewhere, or a similar sibling."""
    section, _, name = key.rpartition(".")
    keys = [other for other in job.defaults if not other.endswith("_target_")]
    moved = [other for other in keys if other.rpartition(".")[2] == name]
    close = difflib.get_close_matches(key, [other for other in keys if abs(len(other) - len(key)) <= 2], 1, 0.85)
    if close and _typo_distance(key, close[0]) <= 2:
        return close[0]
    siblings = [other.rpartition(".")[2] for other in keys if other.rpartition(".")[0] == section]
    alike = [f"{section}.{other}".lstrip(".") for other in difflib.get_close_matches(name, siblings, 1, 0.7)]
    return next(iter(difflib.get_close_matches(key, moved, 1, 0.5) + alike), None)


def _typo_distance(key: str, other: str) -> int:
    """Count the letters added, dropped, changed or swapped. A short name, or one with another digit, is no typo."""
    changes = [opcode for opcode in difflib.SequenceMatcher(None, key, other).get_opcodes() if opcode[0] != "equal"]
    changed = "".join(key[a:b] + other[c:d] for _, a, b, c, d in changes)
    names = key.rpartition(".")[2], other.rpartition(".")[2]
    if re.search(r"\d", changed) or (names[0] != names[1] and len(names[1]) < 6):
        return NO_TYPO
    count = sum(max(b - a, d - c) for _, a, b, c, d in changes)
    return 1 if count == 2 and sorted(key) == sorted(other) else count


def added_keys(job: Job) -> Iterator[Finding]:
    """Flag `+key` for a key that Hydra already has."""
    if not job.stock or job.release.keys_from:
        return
    for key in _added_twice(job):
        severity: Severity = "error" if job.release.exact and not looks_like_a_fork(job) else "warning"
        message = f"{job.release} already has {key}, so Hydra refuses to add it and the job stops at start."
        yield Finding("key-exists", severity, (key,), message, "Remove the +, or write ++.", _HYDRA)


def bad_arguments(job: Job) -> Iterator[Finding]:
    """Flag the arguments that the trainer cannot parse."""
    if not job.stock:
        return
    for argument, reason, fix in job.launch.rejected:
        text = str(argument.value).replace(HOLE, "...")
        yield Finding(
            "bad-argument",
            "error",
            (text.partition("=")[0].lstrip("+"),),
            f"The argument {text!r} stops the job at start: {reason}.",
            fix,
            _HYDRA if job.launch.trainer == "verl" else _SKYRL,
            line=argument.line,
        )


def bad_values(job: Job) -> Iterator[Finding]:
    """Flag text that is given for a boolean or for a size."""
    if job.release.keys_from:
        return
    for key, setting in job.launch.settings.items():
        default, value = job.defaults.get(key), setting.value
        if not isinstance(value, str) or "${" in value or value == "???":
            continue
        if isinstance(default, bool) and value and value.lower() not in ("yes", "no", "on", "off", "auto"):
            message = f"{key} is true or false. {value!r} is text, which Python takes for true."
            yield Finding("bad-value", "warning", (key,), message, "Write true or false, without quotes.", _HYDRA)
        elif type(default) is int and re.search(r"(size|len_per_gpu|length|nodes|per_node|\.n)$", key):
            message = f"{key} is a whole number. {value!r} is text, so the job crashes where it is first used."
            in_file = setting.prefix is None
            fix = "Write a number, without quotes." if in_file else "Write a number; for a sum, $((...))."
            yield Finding("bad-value", "error", (key,), message, fix, _HYDRA)


CHECKS = (unknown_keys, added_keys, bad_arguments, bad_values)
