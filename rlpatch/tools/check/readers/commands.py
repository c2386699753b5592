"""Read a command's words as a launch, behind any launcher: uv run, torchrun, srun or ray job submit."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlpatch.config import values
from rlpatch.config.launch import HOLE, UNKNOWN, CheckError, Form, Launch, Setting, flatten
from rlpatch.core.errors import SettingsError
from rlpatch.patches import PATCHES
from rlpatch.settings import resolve, variable_of
from rlpatch.tools.check.readers.source import Source
from rlpatch.tools.check.shell.lexer import LexError
from rlpatch.tools.check.shell.text import Text
from rlpatch.tools.check.shell.words import Scope, fields, words_in
from rlpatch.tools.check.yaml_files import Composition, read_yaml
from rlpatch.trainers import JOBS

STOCK_CONFIGS = ("ppo_trainer", "ppo_megatron_trainer")
_STOCK_ENTRIES = {name: job.entry_point for name, job in JOBS.items() if job.entry_point}
_OWN_KEYS = {name: job.own_keys for name, job in JOBS.items() if hasattr(job, "own_keys")}
_NO_TRAINING = re.compile(r"verl\.trainer\.main_(generation|eval)|sft|main_generate|entrypoints\.serve")
_TRAINS = re.compile(r"(^|/)(torchrun|deepspeed)$|^torch\.distributed\.|^(verl|skyrl)\.train|train\w*\.py$")
_RUNS = re.compile(rf"(^|/|{HOLE})(python[\d.]*|uv|torchrun|deepspeed|accelerate|srun|mpirun|ray|rlpatch|{HOLE})$")
_NEVER_LAUNCHES = ("pkill", "pgrep", "grep", "which", "command", "log", "pip")  # though they may name a trainer
_TORCHRUN = ("--nproc-per-node", "--nnodes")


def is_launch(words: Sequence[str]) -> bool:
    """Return whether a command starts training, with a known trainer or another."""
    by_module = (
        any(pattern.search(word) for pattern in _STOCK_ENTRIES.values() for word in words[2:3]) and "-m" in words
    )
    if not (by_module or any(map(_RUNS.search, words))) or words[0] in _NEVER_LAUNCHES:
        return False
    start = _entry_index(words)
    if start is None:
        return any(_OWN_KEYS["verl"].match(word) for word in words) and words[0] == HOLE
    return bool(_trainer(words[start], words[start + 1 :]) or any(map(_TRAINS.search, words[: start + 1])))


def bare_words(text: str) -> list[Text]:
    """Return the words of a file that holds only arguments, or nothing if it is another kind of file."""
    with contextlib.suppress(LexError, RecursionError):
        words = [field for word in words_in(Text.numbered(text)) for field in fields(word, Scope())]
        dotted = [bool(re.match(r"[+~]*(\w+\.[\w.]+|model_engine)=", word.chars)) for word in words]
        if words and (dotted[0] or words[0].chars.startswith("--")) and not is_launch([w.chars for w in words]):
            return words
    return []


def read_command(words: list[Text], exported: Mapping[str, Text], source: Source) -> Launch:
    """Return the launch that a command makes, given the variables that the script has exported."""
    chars = [word.chars for word in words]
    start = _entry_index(chars) or 0
    entry = re.sub(r"\.py$", "", chars[start]).replace("/", ".")
    launch = read_arguments(words[start + 1 :], source, Form.COMMAND, entry)
    launch.program = ("-m", chars[start]) if chars[start - 1 : start] == ["-m"] else (chars[start],)
    launch.line, launch.submitted = words[0].line, "submit" in chars[:start]
    stock = _STOCK_ENTRIES.get(launch.trainer or "")
    launch.own_entry |= bool(stock and not stock.search(entry)) or "trainer.override_entrypoint" in launch.settings
    shell = {} if launch.submitted else {name: _variable(text) for name, text in exported.items()}
    launch.environment = shell | _wrappers_variables(words[:start], source)
    if launch.trainer == "megatron":
        before = _flags(words[:start])
        launch.settings |= {
            key: setting for flag, setting in before.items() if (key := flag.replace("_", "-")) in _TORCHRUN
        }
    launch.flags = {
        name: setting.value for name, setting in launch.environment.items() if isinstance(setting.value, str)
    }
    if "run" in chars[:start] and any(word.endswith("rlpatch") for word in chars[:start]):
        launch.patches = _patches(chars[:start], launch.flags)
    return launch


def read_arguments(words: list[Text], source: Source, form: Form, entry: str = "") -> Launch:
    """Return the launch that these arguments give to the module `entry`, as Megatron flags or as overrides."""
    launch = Launch(_trainer(entry, [word.chars for word in words]), form, words[0].line if words else None)
    launch.entry, launch.arguments = entry, tuple(word.chars for word in words)
    if launch.trainer == "megatron":
        launch.settings = _flags(words)
        # A value that is unknown follows its flag; anything else that is unknown may be more flags.
        launch.incomplete = "--yaml-cfg" in launch.settings or any(
            word.chars == HOLE and not (index and words[index - 1].chars.startswith("--"))
            for index, word in enumerate(words)
        )
    elif launch.trainer:
        _read_overrides(launch, words, source)
    return launch


def trainer_of(keys: Sequence[str]) -> str | None:
    """Return the trainer that most of these keys or overrides belong to, or None."""
    counts = {name: sum(bool(pattern.match(key.lstrip("+~"))) for key in keys) for name, pattern in _OWN_KEYS.items()}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def add_config(launch: Launch, source: Source, folder: str, config: dict[str, Setting], line: int | None) -> None:
    """Set the launch's settings to a user's Hydra config, composed with the files in `folder` that it builds on.

    The settings from those other files are attributed to `line`.
    """

    def read(name: str) -> dict[str, Setting] | None:
        if not name:
            return config
        text = source.nearby(f"{folder}/{name}.yaml")
        return _on_line(read_yaml(text or ""), line) or None

    composed = Composition(read).add("")
    bases = [name for name in composed.missing if name in STOCK_CONFIGS]
    launch.config_name = bases[0] if bases else ""
    launch.incomplete |= len(bases) < len(composed.missing)
    launch.own_entry |= len(bases) < len(composed.missing) or (not bases and launch.form is Form.COMMAND)
    engine = {key: Setting(option, line) for key, option in composed.choices.items() if key == "model_engine"}
    launch.settings = engine | composed.settings


def _on_line(settings: dict[str, Setting], line: int | None) -> dict[str, Setting]:
    return {key: Setting(setting.value, line) for key, setting in settings.items()}


def _entry_index(words: Sequence[str]) -> int | None:
    """Return the index of the last module or Python file before the trainer's own arguments."""
    entry = None
    for index, word in enumerate(words):
        if entry is not None and any(pattern.match(word.lstrip("+")) for pattern in _OWN_KEYS.values()):
            break
        after_python = index and re.search(rf"(^|/|{HOLE})python[\d.]*$", words[index - 1]) and word == HOLE
        named = (index and words[index - 1] == "-m") or (word.endswith(".py") and "=" not in word) or after_python
        if named and (entry is None or re.match(r"rlpatch$|torch\.distributed|\w+$|.*launch", words[entry])):
            entry = index
    return entry


def _trainer(entry: str, words: Sequence[str]) -> str | None:
    """Return the trainer that an entry point and its arguments belong to, or None if there is none."""
    module = re.sub(r"\.py$", "", entry).replace("/", ".")
    stock = next((name for name, pattern in _STOCK_ENTRIES.items() if pattern.search(module)), None)
    if words and "=" not in words[0]:  # a launcher may take the real module as its argument
        module = f"{module} {words[0]}"
    by_keys = trainer_of(words) or ("megatron" if re.search(r"pretrain_\w+( |$)", module) else None)
    return stock or (None if _NO_TRAINING.search(module) and by_keys != "megatron" else by_keys)


def _variable(text: Text) -> Setting:
    return Setting(text.chars if text.known else UNKNOWN, text.line)


def _flags(words: list[Text]) -> dict[str, Setting]:
    """Return argparse-style flags as settings. A flag without a value is True."""
    given: dict[str, tuple[int, list[str]]] = {}
    current: list[str] = []
    for word in words:
        if word.chars.startswith("--"):
            flag, equals, value = word.chars.partition("=")
            current = [value] if equals else []
            given[flag] = word.line, current
        else:
            current.append(word.chars)
    return {flag: Setting(values.scalar(" ".join(rest)) if rest else True, at) for flag, (at, rest) in given.items()}


def _read_overrides(launch: Launch, words: list[Text], source: Source) -> None:
    """Apply Hydra's options, and then the `key=value` overrides, to the launch."""
    options: dict[str, Text] = {}
    overrides: list[Text] = []
    remaining = iter(words)
    for word in remaining:
        flag, equals, _ = word.chars.partition("=")
        if flag in ("--config-name", "--config-path", "--config-dir", "-cn", "-cp", "-cd"):
            value = word[len(flag) + 1 :] if equals else next(remaining, Text())
            options["name" if flag.endswith(("name", "cn")) else "folder"] = value
        elif word.chars.startswith("-"):
            launch.own_entry = True  # a sweep, or flags of the user's own
        else:
            overrides.append(word)
    _choose_config(launch, options, source)
    for word in overrides:
        _apply_override(launch, word)
    # These choose other config files, whose keys and defaults are not known.
    if any("@" in key or key == "hydra.searchpath" for key in launch.settings):
        launch.own_entry = launch.incomplete = True


def _choose_config(launch: Launch, options: dict[str, Text], source: Source) -> None:
    """Load the config that `--config-name` and `--config-path` choose, unless it is one of verl's own."""
    name = options.get("name", Text.on(0, "ppo_trainer")).chars.removesuffix(".yaml")
    folder = options.get("folder", Text.on(0, "config")).chars.rstrip("/")
    launch.config_name = name
    if name in STOCK_CONFIGS and re.fullmatch(r"(\./)?config|.*verl/trainer/config", folder):
        return
    line = (options.get("name") or options["folder"]).line
    try:
        text = source.nearby(f"{folder}/{name}.yaml") if HOLE not in name else None
        if text:
            add_config(launch, source, folder, _on_line(read_yaml(text), line), line)
            return
    except CheckError as error:
        raise CheckError(f"{name}.yaml: {error}") from None
    launch.own_entry = launch.incomplete = True


def _apply_override(launch: Launch, word: Text) -> None:
    """Add one override to the launch's settings, or to its rejected arguments if the trainer would refuse it."""

    def reject(reason: str, fix: str = "Quote the value, and leave no space around =.") -> None:
        launch.rejected.append((Setting(word.chars, word.line), reason, fix))

    name, equals, text = word.chars.strip().partition("=")
    key, by_hydra = name.lstrip("+~"), launch.trainer == "verl" or "skyrl_train" in launch.entry
    prefix = name.removesuffix(key)
    if HOLE in name:
        launch.incomplete = True
    elif not name and not equals:
        if word.chars or launch.trainer == "verl":
            reject("it is empty", "Remove the space after the backslash." if word.chars == " " else "Remove it.")
    elif values.hydra_problem(f"{name}{equals}"):
        reject("it is not of the form key=value")
    elif prefix and not by_hydra:
        reject(f"{prefix} is Hydra's, and SkyRL does not take it", f"Remove the {prefix}.")
    else:
        value, earlier = None if prefix == "~" else values.parse(text, by_hydra=by_hydra), launch.settings.get(key)
        merges = isinstance(value, dict | list) and launch.trainer == "verl"
        if by_hydra and HOLE not in text and (problem := values.hydra_problem(f"key={text}")):
            reject(problem)
        if prefix == "+" and not merges and earlier and earlier.value is not None and launch.trainer == "verl":
            reject("+ adds a key, and this one is already set", "Remove the +.")
        if prefix and merges:
            prefix = "++"
        setting = Setting(value, word.line, earlier.prefix if earlier else prefix, text if value is UNKNOWN else "")
        launch.settings |= {inner: replace(setting, value=leaf) for inner, leaf in flatten({key: value}).items()}


def _wrappers_variables(words: list[Text], source: Source) -> dict[str, Setting]:
    """Return the variables set by `env A=B`, `docker run -e A=B`, or the runtime env of `ray job submit`."""
    assignments = {word.chars.partition("=")[0]: word for word in words if re.match(r"[A-Z_][A-Z0-9_]*=", word.chars)}
    variables = {name: _variable(word[len(name) + 1 :]) for name, word in assignments.items()}
    for index, word in enumerate(words):
        flag, equals, text = word.chars.partition("=")
        if flag in ("--runtime-env", "--runtime-env-json"):
            text = text if equals else "".join(following.chars for following in words[index + 1 : index + 2])
            with contextlib.suppress(CheckError):
                for key, setting in read_yaml(text if flag.endswith("json") else source.nearby(text) or "").items():
                    if key.startswith("env_vars."):
                        variables[key.partition(".")[2]] = _variable(Text.on(word.line, str(setting.value)))
    return variables


def _patches(words: list[str], variables: dict[str, str]) -> frozenset[str]:
    """Return the patches that this `rlpatch run` would apply, and add its flags to `variables`."""
    for flag, value in re.findall(r"--(disable|set)[= ](\S+)", " ".join(words)):
        name, _, text = value.partition("=")
        variables |= {variable_of(option): text if flag == "set" else "0" for option in name.split(",")}
    try:
        settings = resolve({}, variables)
    except SettingsError as error:
        raise CheckError(f"its `rlpatch run` would stop: {error}") from None
    return frozenset(patch.name for patch in PATCHES if settings.enabled(patch.name))
