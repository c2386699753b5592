"""A shell script's launches. A setting is known only if it is the same on every path through the script."""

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
    """`text` is the part of the source that is a script, if not all of it is."""
    text = source.text if text is None else text
    script = _Script(source, _PLACEHOLDER.sub(HOLE, text))
    try:
        paths = script.paths(source.variables)
        reading = Contents(script.launches(paths), list(shell_rules.findings(paths)))
        for name, value in _switches(text, paths)[:MOST_SWITCHES]:
            if script.steps > MOST_STEPS:
                break
            switched = script.paths({**source.variables, name: value}, crashes=False)
            reading.switched[f"{name}={value}"] = script.launches(switched)
    except (ShellSyntaxError, LexError) as error:
        raise CheckError(str(error)) from None
    except (TooLongError, RecursionError):
        raise CheckError("it loops or nests too far to be followed") from None
    unread = {name.line: name.chars.replace(HOLE, "...") for path in paths for name in path.unread}
    reading.remarks = [f"line {line}: {name} was not found, so was not read" for line, name in sorted(unread.items())]
    if source.windows:
        reading.remarks.append("it has CRLF line ends, which bash cannot run: convert it with dos2unix")
    if not any(launch.trainer for launch in reading.launches):
        reading.remarks.append("it starts no verl, SkyRL or Megatron-LM training that could be followed")
    return reading


class _Script:
    def __init__(self, source: Source, text: str) -> None:
        self._source, self._text = source, Text.numbered(text)
        self._world = World(is_launch, functools.cache(source.nearby))
        self.steps = 0
        self._read: dict[object, Launch] = {}
        nodes = re.search(r"^#SBATCH +(?:--nodes[= ]|-N ?)(\d+)\s", text, re.M)
        self._slurm = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes[1]) if nodes else {}
        gpus = re.search(r"^#SBATCH +(?:--gres[= ]gpu:|--gpus-per-node[= ])(?:[\w.-]+:)?(\d{1,3})\s", text, re.M)
        self._about = {"slurm_gpus": gpus and int(gpus[1]), "installs_own": bool(_INSTALLS.search(text))}
        self._first_line = re.match(r"#!\S*sh +-\w*e", text)
        self._takes_more = source.arguments is None and bool(re.search(r"\$\{?[@*]", text))

    def paths(self, variables: Mapping[str, str], crashes: bool = True) -> list[Path]:
        def follow(path: Path) -> None:
            given = self._source.arguments
            scope = Scope(exported=set(variables), defaults=path.defaults)
            scope.arguments = None if given is None else [Text.on(1, each) for each in given]
            scope.values = {name: [Text.on(1, value)] for name, value in {**self._slurm, **variables}.items()}
            path.may_crash = crashes
            path.status = Shell(self._world, path, scope, {"e"} if self._first_line else set()).script(self._text)

        paths = list(explore(follow))
        self.steps += sum(path.steps for path in paths)
        return paths

    def launches(self, paths: Sequence[Path]) -> list[Launch]:
        versions: dict[tuple[int, int], dict[int, Launch]] = {}
        for path in paths:
            seen: Counter[int] = Counter()
            for command in path.launches[:MOST_LAUNCHES]:
                seen[command.line] += 1
                launch = self._launch(command)
                versions.setdefault((command.line, seen[command.line]), {})[id(launch)] = launch
        return [functools.reduce(_common, each.values()) for _, each in sorted(versions.items())]

    def _launch(self, command: Command) -> Launch:
        key = tuple(command.words), tuple(sorted(command.environment.items())), command.guessed
        if key not in self._read:
            self._read[key] = read_command(command.words, command.environment, self._source)
            vars(self._read[key]).update(self._about, takes_more=self._takes_more, guessed=command.guessed)
        return self._read[key]


def _common(a: Launch, b: Launch) -> Launch:
    if a.trainer != b.trainer:
        return replace(a if a.trainer else b, incomplete=True, own_entry=True)
    differ = a.config_name != b.config_name
    return replace(
        a,
        settings=_agreed(a.settings, b.settings),
        environment=_agreed(a.environment, b.environment),
        rejected=[each for each in a.rejected if each in b.rejected],
        own_entry=a.own_entry or b.own_entry or differ,
        incomplete=a.incomplete or b.incomplete or differ,
        guessed=a.guessed or b.guessed,
        patches=a.patches | b.patches,
    )


def _agreed(a: dict[str, Setting], b: dict[str, Setting]) -> dict[str, Setting]:
    def one(key: str) -> Setting:
        if key in a and key in b:
            return a[key] if a[key].value == b[key].value else replace(a[key], value=UNKNOWN)
        return Setting(UNKNOWN, (a.get(key) or b[key]).line, "++")  # the path that sets it may never be taken

    return {key: one(key) for key in a | b}


def _switches(text: str, paths: Sequence[Path]) -> list[tuple[str, str]]:
    """The variables that are off by default and that the script branches on, each with the value for on."""
    defaults = {name: value for path in paths if path.launches for name, value in path.defaults.items()}
    tested = set(re.findall(r"(?:\[ |\[ ! |&& |\|\| |\(\( ?)\"?\$?\{?([A-Za-z_]\w*)", text))
    off = [name for name, value in defaults.items() if value in _ON and name in tested and "RANK" not in name]
    # Those that choose a backend conflict most often, so they must not fall beyond the limit.
    return [(name, _ON[defaults[name]]) for name in sorted(off, key=lambda name: "FSDP" not in name.upper())]
