"""Read a shell script's launches. A setting is known only if it is the same on every path through the script."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlpatch.config.launch import HOLE, UNKNOWN, CheckError, Contents, Launch, Setting
from rlpatch.tools.check.readers.commands import is_launch, read_command
from rlpatch.tools.check.readers.source import Source
from rlpatch.tools.check.rules import shell as shell_rules
from rlpatch.tools.check.shell.interpreter import Shell, TooLongError, World
from rlpatch.tools.check.shell.lexer import LexError
from rlpatch.tools.check.shell.paths import MOST_STEPS, Command, Path, explore
from rlpatch.tools.check.shell.syntax import ShellSyntaxError
from rlpatch.tools.check.shell.text import Text
from rlpatch.tools.check.shell.words import Scope

MOST_LAUNCHES = 40
MOST_SWITCHES = 16
_PLACEHOLDER = re.compile(r"(?<=[=/])<[A-Za-z_][^<>\n]*>( \(e\.g.*\))?")
_INSTALLS = re.compile(r"^[^#\n]{0,80}pip3? install[^\n]{0,80}( -e | --editable | git\+| \.$)", re.M)
_ON = {"0": "1", "false": "true", "False": "True"}


def read_script(source: Source, text: str | None = None) -> Contents:
    """Return a script's launches and its own faults. `text` is the script, if it is only a part of `source`."""
    text = source.text if text is None else text
    script = _Script(source, _PLACEHOLDER.sub(HOLE, text))
    try:
        paths = script.paths(source.variables)
        contents = Contents(script.launches(paths), list(shell_rules.findings(paths)))
        for name, value in _switches(text, paths)[:MOST_SWITCHES]:
            if script.steps > MOST_STEPS:
                break
            switched = script.paths({**source.variables, name: value}, crashes=False)
            contents.switched[f"{name}={value}"] = script.launches(switched)
    except (ShellSyntaxError, LexError) as error:
        raise CheckError(str(error)) from None
    except (TooLongError, RecursionError):
        raise CheckError("it loops or nests too far to be followed") from None
    unread = {name.line: name.chars.replace(HOLE, "...") for path in paths for name in path.unread}
    contents.remarks = [f"line {line}: {name} was not found, so was not read" for line, name in sorted(unread.items())]
    if source.windows:
        contents.remarks.append("it has CRLF line ends, which bash cannot run: convert it with dos2unix")
    if not any(launch.trainer for launch in contents.launches):
        contents.remarks.append("it starts no verl, SkyRL or Megatron-LM training that could be followed")
    return contents


class _Script:
    """Explores the paths through one script, and merges the launches on them."""

    def __init__(self, source: Source, text: str) -> None:
        self._source, self._text = source, Text.numbered(text)
        self._world = World(is_launch, functools.cache(source.nearby))
        self.steps = 0
        self._read: dict[object, Launch] = {}
        nodes = re.search(r"^#SBATCH +(?:--nodes[= ]|-N ?)(\d+)\s", text, re.M)
        self._slurm = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes[1]) if nodes else {}
        gpus = re.search(r"^#SBATCH +(?:--gres[= ]gpu:|--gpus-per-node[= ])(?:[\w.-]+:)?(\d{1,3})\s", text, re.M)
        self._script_facts = {"slurm_gpus": gpus and int(gpus[1]), "installs_own": bool(_INSTALLS.search(text))}
        self._starts_with_errexit = re.match(r"#!\S*sh +-\w*e", text)
        self._takes_more = source.arguments is None and bool(re.search(r"\$\{?[@*]", text))

    def paths(self, variables: Mapping[str, str], *, crashes: bool = True) -> list[Path]:
        """Follow the paths through the script under these variables. With `crashes`, some have a failing trainer."""

        def follow(path: Path) -> None:
            given = self._source.arguments
            scope = Scope(exported=set(variables), defaults=path.defaults)
            scope.arguments = None if given is None else [Text.on(1, argument) for argument in given]
            scope.values = {name: [Text.on(1, value)] for name, value in {**self._slurm, **variables}.items()}
            path.may_crash = crashes
            path.status = Shell(self._world, path, scope, {"e"} if self._starts_with_errexit else set()).script(
                self._text
            )

        paths = list(explore(follow))
        self.steps += sum(path.steps for path in paths)
        return paths

    def launches(self, paths: Sequence[Path]) -> list[Launch]:
        """Return each launch once, with the settings that all the paths to it agree on."""
        versions: dict[tuple[int, int], dict[int, Launch]] = {}
        for path in paths:
            seen: Counter[int] = Counter()
            for command in path.launches[:MOST_LAUNCHES]:
                seen[command.line] += 1
                launch = self._launch(command)
                versions.setdefault((command.line, seen[command.line]), {})[id(launch)] = launch
        return [functools.reduce(_common, alternatives.values()) for _, alternatives in sorted(versions.items())]

    def _launch(self, command: Command) -> Launch:
        key = tuple(command.words), tuple(sorted(command.environment.items())), command.guessed
        if key not in self._read:
            self._read[key] = read_command(command.words, command.environment, self._source)
            vars(self._read[key]).update(self._script_facts, takes_more=self._takes_more, guessed=command.guessed)
        return self._read[key]


def _common(first: Launch, second: Launch) -> Launch:
    """Merge two paths' versions of one launch."""
    if first.trainer != second.trainer:
        return replace(first if first.trainer else second, incomplete=True, own_entry=True)
    differ = first.config_name != second.config_name
    return replace(
        first,
        settings=_agreed(first.settings, second.settings),
        environment=_agreed(first.environment, second.environment),
        rejected=[argument for argument in first.rejected if argument in second.rejected],
        own_entry=first.own_entry or second.own_entry or differ,
        incomplete=first.incomplete or second.incomplete or differ,
        guessed=first.guessed or second.guessed,
        patches=first.patches | second.patches,
    )


def _agreed(first: dict[str, Setting], second: dict[str, Setting]) -> dict[str, Setting]:
    """Merge two paths' settings. A value on which they differ becomes `UNKNOWN`."""

    def merge(key: str) -> Setting:
        if key in first and key in second:
            return first[key] if first[key].value == second[key].value else replace(first[key], value=UNKNOWN)
        return Setting(UNKNOWN, (first.get(key) or second[key]).line, "++")  # the path that sets it may never be taken

    return {key: merge(key) for key in first | second}


def _switches(text: str, paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Return the variables that are off by default and that the script branches on, each with its value for on."""
    defaults = {name: value for path in paths if path.launches for name, value in path.defaults.items()}
    tested = set(re.findall(r"(?:\[ |\[ ! |&& |\|\| |\(\( ?)\"?\$?\{?([A-Za-z_]\w*)", text))
    off = [name for name, value in defaults.items() if value in _ON and name in tested and "RANK" not in name]
    # Those that choose a backend conflict most often, so they must not fall beyond the limit.
    return [(name, _ON[defaults[name]]) for name in sorted(off, key=lambda name: "FSDP" not in name.upper())]
