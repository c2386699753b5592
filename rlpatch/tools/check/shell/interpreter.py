"""Follow one path through a script: its variables, its control flow and its exit status."""

import functools
import glob
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from tree_sitter import Node

from rlpatch.config.launch import HOLE
from rlpatch.tools.check.shell.assignments import Hidden, assign, calculate, declare
from rlpatch.tools.check.shell.conditions import holds
from rlpatch.tools.check.shell.lexer import ASSIGNMENT, LexError
from rlpatch.tools.check.shell.paths import Command, Path
from rlpatch.tools.check.shell.syntax import ShellSyntaxError, Tree, parse
from rlpatch.tools.check.shell.text import Text
from rlpatch.tools.check.shell.words import Scope, document, fields, whole

MOST_STEPS = 30_000
MOST_ROUNDS = 200
DEEPEST = 12
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_SHELLS = re.compile(r"(.*/)?(ba|z|da)?sh")
_RUNS_SCRIPTS = re.compile(rf"{_SHELLS.pattern}|sbatch|qsub|bsub|ssh")
_SETTING = re.compile(r"\+{0,2}\w+(\.\w+)+=|--\w")
_TOOL_SETUP = re.compile(r"(activate|conda\.sh|shrc|profile|set_env\.sh)$")  # these hold no job's settings
_parse = functools.lru_cache(maxsize=32)(parse)


class _Leave(Exception):  # noqa: N818 - control flow, not an error
    """Unwinds the interpreter for `exit`, `return`, `break` or `continue`."""

    def __init__(self, how: str, status: int | None) -> None:
        self.how, self.status = how, status


class TooLongError(Exception):
    """The script loops or recurses beyond what is worth following."""


@dataclass(frozen=True)
class World:
    """What the interpreter is told about everything outside the script."""

    is_launch: Callable[[list[str]], bool]
    read_script: Callable[[str], str | None]


@dataclass
class Shell:
    """Interprets a script along one path, and records in that path what the script would launch."""

    world: World
    path: Path
    scope: Scope
    options: set[str] = field(default_factory=set)
    functions: dict[str, tuple[Tree, Node]] = field(default_factory=dict)
    hidden: Hidden = field(default_factory=dict)
    tested: bool = False  # inside a condition, where `set -e` does not act
    detached: bool = False  # nobody waits for this command
    depth: int = 0
    status: int | None = 0

    def script(self, source: Text) -> int | None:
        """Follow a whole script, and return its exit status, or None if that is unknown."""
        tree = _parse(source)
        return self._until(("exit", "return"), lambda: self._block(tree, tree.root.children))

    def _until(self, ways: Sequence[str], work: Callable[[], int | None]) -> int | None:
        """Run `work`, and catch the builtins in `ways` that would leave it."""
        try:
            return work()
        except _Leave as leave:
            if leave.how not in ways:
                raise
            return leave.status

    def _subshell(self) -> "Shell":
        return replace(self, scope=self.scope.copy(), options=set(self.options), functions=dict(self.functions))

    def _in_subshell(self, tree: Tree, nodes: Iterable[Node], *, detached: bool = False) -> int | None:
        shell = self._subshell()
        shell.detached |= detached
        return self._until(("exit", "return", "break", "continue"), lambda: shell._block(tree, nodes))

    def _block(self, tree: Tree, nodes: Iterable[Node]) -> int | None:
        status: int | None = 0
        for node in nodes:
            if node.is_named and node.next_sibling and node.next_sibling.type == "&" and not self.detached:
                self._in_subshell(tree, [node], detached=True)
                status = 0
            elif node.is_named:
                status = self._statement(tree, node)
        return status

    def _test(self, tree: Tree, nodes: Iterable[Node]) -> bool:
        """Follow the commands of a condition, and return whether they succeed."""
        before, self.tested = self.tested, True
        try:
            return not self._block(tree, nodes)
        finally:
            self.tested = before

    def _statement(self, tree: Tree, node: Node) -> int | None:
        self.path.steps += 1
        if self.path.steps > MOST_STEPS or self.depth > DEEPEST:
            raise TooLongError
        status = self._status_of(tree, node)
        self.status = status
        shown = [Text.on(0, HOLE if status is None else str(status))]
        self.scope.values["?"] = shown
        if node.type in ("command", "subshell"):
            self.scope.values["PIPESTATUS"] = shown
        if status and "e" in self.options and not self.tested and node.type in ("command", "pipeline", "subshell"):
            raise _Leave("exit", status)
        return status

    def _status_of(self, tree: Tree, node: Node) -> int | None:
        parts = node.named_children
        match node.type:
            case "command":
                return self._command_with_input(tree, node)
            case "list":
                joint = next(child.type for child in node.children if not child.is_named)
                return (
                    self._statement(tree, parts[1]) if self._test(tree, parts[:1]) == (joint == "&&") else self.status
                )
            case "negated_command":
                return int(self._test(tree, parts))
            case "pipeline":
                return self._pipeline(tree, parts)
            case "subshell":
                return self._in_subshell(tree, parts)
            case "if_statement":
                return self._if(tree, node)
            case "case_statement":
                return self._case(tree, parts)
            case "for_statement":
                return self._for(tree, node)
            case "while_statement":
                return self._while(tree, node)
            case "function_definition":
                self.functions[tree.words(parts[0])[0].chars] = tree, parts[-1]
                return 0
        return self._block(tree, parts)

    def _pipeline(self, tree: Tree, parts: list[Node]) -> int | None:
        crashed_before, statuses = self.path.crashed, []
        for part in parts:
            # Only the last command's status is what a condition asks about.
            statuses.append(replace(self, tested=self.tested and part == parts[-1])._in_subshell(tree, [part]))
        self.scope.values["PIPESTATUS"] = [Text.on(0, HOLE if status is None else str(status)) for status in statuses]
        failure = next(filter(None, reversed(statuses)), statuses[-1])
        if "pipefail" in self.options or self.path.crashed is crashed_before or statuses[-1] != 0:
            return failure if "pipefail" in self.options else statuses[-1]
        # Going on as if the pipe kept the status shows whether something else would hide the crash as well.
        if self.path.ask("the pipe keeps the status", usually=False):
            return failure
        self.path.pipe = self.path.last
        return 0

    def _if(self, tree: Tree, node: Node) -> int | None:
        branches = [node, *(child for child in node.children if child.type in ("elif_clause", "else_clause"))]
        for branch in branches:
            children = [child for child in branch.children if child not in branches]
            then = next((index for index, child in enumerate(children) if child.type == "then"), 0)
            if branch.type == "else_clause" or self._test(tree, children[:then]):
                return self._block(tree, children[then:])
        return 0

    def _case(self, tree: Tree, parts: list[Node]) -> int | None:
        word = tree.words(parts[0])[0]
        subject = whole(word, self.scope)
        for item in parts[1:]:
            patterns = item.children_by_field_name("value")
            for pattern in (whole(text, self.scope) for node in patterns for text in tree.words(node)):
                if pattern.chars == "*" or (subject.known and pattern.known):
                    matches = fnmatchcase(subject.chars, pattern.chars)
                else:
                    matches = self.path.ask(f"{word.chars} is {pattern.chars}", usually=False)
                if matches:
                    return self._block(tree, (child for child in item.named_children if child not in patterns))
        return 0

    def _for(self, tree: Tree, node: Node) -> int | None:
        name, *listed = (word for child in node.named_children[:-1] for word in tree.words(child))
        items = [field for word in listed for field in fields(word, self.scope)] if listed else self.scope.arguments
        if name.chars.startswith("(("):
            name, items = Text.on(0, "".join(re.findall(r"\w+", name.chars)[:1])), [Text.on(name.line, HOLE)]

        def rounds() -> Iterable[None]:
            before, counted = dict(self.scope.values), len(items or []) <= MOST_ROUNDS
            for item in (items or [])[:MOST_ROUNDS]:
                many = bool(re.search(r"[*?]|\{.*\}", item.chars))
                counted = counted and not many and item.chars != HOLE
                self.scope.set(name.chars, Text.on(item.line, HOLE) if many else item)
                yield None
            if not counted:
                self.scope.forget_changes(before)

        return self._loop(tree, node, rounds())

    def _while(self, tree: Tree, node: Node) -> int | None:
        condition = node.named_children[:-1]
        text = " ".join(word.chars for part in condition for word in tree.words(part))
        if self.scope.arguments is None and re.search(r"\$\{?[#1]|getopts", text):
            return 0  # it reads the script's arguments, and none were given

        def rounds() -> Iterable[None]:
            asked, before = len(self.path.asked), dict(self.scope.values)
            for _ in range(MOST_ROUNDS):
                if self._test(tree, condition) == (node.children[0].type == "until"):
                    return
                yield None
                if len(self.path.asked) > asked:  # a second round would get the same answers
                    break
            self.scope.forget_changes(before)

        return self._loop(tree, node, rounds())

    def _loop(self, tree: Tree, node: Node, rounds: Iterable[None]) -> int | None:
        def run() -> int | None:
            body = node.named_children[-1:]
            return [0, *(self._until(("continue",), lambda: self._block(tree, body)) for _ in rounds)][-1]

        return self._until(("break",), run)

    def _command_with_input(self, tree: Tree, node: Node) -> int | None:
        """Follow a command. Its here-document is a script if it goes to a shell, `sbatch` or `ssh`, or to a file."""
        words, given = tree.words(node), tree.input_of(node)
        if given is None or given.body is None:
            return self._command(words)
        body, names = document(given.body, self.scope, expands=given.expands), [word.chars for word in words]
        following = node.parent and node.parent.type == "pipeline" and node.next_named_sibling
        readers = [word.chars for word in tree.words(following)] if following and names[0] == "cat" else names
        if "read" in names[:2]:
            self.scope.set(names[-1], body)
        elif given.file and names[0] == "cat":
            self.path.written[whole(given.file, self.scope).chars] = body
        elif any(_RUNS_SCRIPTS.fullmatch(name) for name in readers) and "-c" not in readers:
            return self._child([Text.on(body.line, "-c"), body])
        else:
            return self._command(words)
        return 0

    def _command(self, words: list[Text]) -> int | None:
        if not words:
            return 0
        self.path.last = words[0]
        question = " ".join(word.chars for word in words)
        if words[0].chars.startswith("(("):
            return self._condition_status(calculate(self.scope, whole(words[0][2:-2], self.scope)), question)
        if words[0].chars == "[[":
            return self._condition_status(
                holds(list(map(self._operand, words[:-2], words[1:-1])), patterns=True), question
            )
        if words[0].chars in _DECLARATIONS:
            return declare(self.scope, self.path, self.hidden, words[0].chars, words[1:])
        count = next((index for index, word in enumerate(words) if not ASSIGNMENT.match(word.chars)), len(words))
        arguments = [field for word in words[count:] for field in fields(word, self.scope)]
        self.path.steps += sum(len(field.chars) for field in arguments) // 200
        before = self.scope.copy() if count and arguments else self.scope
        names = {assign(self.scope, self.path, word) for word in words[:count]}
        if not arguments:
            self.scope.exported |= names if "a" in self.options else set()
            return 0
        exported = names - self.scope.exported
        self.scope.exported |= names
        try:
            return self._invoke(arguments, question)
        finally:  # assignments before a command hold for that command only
            self.scope.exported -= exported
            self.scope.restore({name: before.values.get(name) for name in names})

    def _operand(self, previous: Text, word: Text) -> str:
        """Expand an operand of `[[`. After `==`, a quoted word is escaped so that it is not taken for a glob."""
        text = whole(word, self.scope).chars
        is_plain = previous.chars in ("=", "==", "!=") and re.fullmatch(r'"[^"]*"|\'[^\']*\'', word.chars)
        return glob.escape(text) if is_plain else text

    def _condition_status(self, truth: bool | None, question: str) -> int | None:
        """Return a condition's exit status. If its truth is unknown and the script tests it, the path decides."""
        if truth is None and not self.tested:
            return 0
        return int(not (self.path.ask(question, usually=True) if truth is None else truth))

    def _invoke(self, arguments: list[Text], question: str) -> int | None:
        """Follow an expanded command: a function, a builtin or an external program."""
        name, *rest = (argument.chars for argument in arguments)
        if name in self.functions:
            return self._call(*self.functions[name], arguments[1:])
        if name in ("exit", "return", "break", "continue"):
            given = rest[0] if rest and name in ("exit", "return") else ""
            if not given:
                raise _Leave(name, self.status)
            raise _Leave(name, int(given) if given.isdecimal() else None)
        match name:
            case "true" | ":" | "echo" | "printf" | "cd" | "false" if "-v" not in rest[:1]:
                return int(name == "false")
            case "[" | "test":
                return self._condition_status(holds(rest[:-1] if name == "[" else rest, patterns=False), question)
            case "set":
                self._set_options(arguments[1:])
            case "unset":
                self.scope.values.update({variable: [] for variable in rest})
            case "read" | "mapfile" | "readarray" | "getopts" | "printf":
                self.scope.values.update({variable: [Text.on(arguments[0].line, HOLE)] for variable in rest})
                return self._condition_status(None, question)
            case "let":
                for argument in arguments[1:]:
                    calculate(self.scope, argument)
            case "shift":
                count = self.scope.number(rest[0] if rest else "1") or 1
                self.scope.arguments = self.scope.arguments and self.scope.arguments[count:]
            case "trap" if "ERR" in rest and "exit" in rest[0]:
                self.options.add("e")
            case "eval":
                return self._inline(Text.join(arguments[1:], " "))
            case "source" | "." if rest:
                return self._source(arguments[1])
            case "exec" if rest:
                raise _Leave("exit", self._external(arguments[1:], question))
            case _:
                return self._external(arguments, question)
        return 0

    def _set_options(self, arguments: list[Text]) -> None:
        sign = "-"
        for index, word in enumerate(argument.chars for argument in arguments):
            if word == "--":
                self.scope.arguments = arguments[index + 1 :]
                return
            sign = word[0] if word.startswith(("-", "+")) else sign
            names = set(word[1:]) if word.startswith(sign) else {{"errexit": "e", "allexport": "a"}.get(word, word)}
            (self.options.update if sign == "-" else self.options.difference_update)(names)

    def _call(self, tree: Tree, body: Node, arguments: list[Text]) -> int | None:
        outer, self.scope.arguments = self.scope.arguments, arguments
        inner = replace(self, hidden={}, depth=self.depth + 1)
        try:
            return self._until(("return",), lambda: inner._statement(tree, body))
        finally:
            self.scope.arguments = outer
            self.scope.restore(inner.hidden)

    def _source(self, name: Text) -> int | None:
        source = self._read(name)
        if not (source.chars or _TOOL_SETUP.search(name.chars)) and self.path.sure_defaults is None:
            self.path.sure_defaults = len(self.path.defaults)
        return self._until(("return",), lambda: self._inline(source))

    def _read(self, name: Text) -> Text:
        """Return another script's text, attributed to the line that names it. It is empty if the file is not found."""
        text = self.world.read_script(name.chars)
        if text is None:
            self.path.unread.append(name)
        self.path.steps += len(text or "") // 200
        return Text.on(name.line, text or "")

    def _inline(self, source: Text) -> int | None:
        try:
            tree = _parse(source)
            return replace(self, depth=self.depth + 1)._block(tree, tree.root.children)
        except (ShellSyntaxError, LexError):
            return None

    def _external(self, arguments: list[Text], question: str) -> int | None:
        """Follow a program that is a shell, or record it if it starts training. No program is run."""
        words = [argument.chars for argument in arguments]
        if _SETTING.match(words[0]):
            self.path.strays += [argument for argument in arguments if _SETTING.match(argument.chars)]
            return None
        for index, word in enumerate(words):
            if _SHELLS.fullmatch(word) or word == "sbatch" or (index == 0 and word.endswith(".sh")):
                launches = len(self.path.launches)
                status = self._child(arguments[index + (not word.endswith(".sh")) :])
                if len(self.path.launches) > launches:
                    return status
                break
        if not self.world.is_launch(words):
            # `wait` and the like hand on a status that is not followed.
            return None if words[0] in ("wait", "kill") else self._condition_status(None, question)
        exported = {name: items[0] for name in self.scope.exported if (items := self.scope.values.get(name))}
        command = Command(arguments, exported, self.path.sure_defaults not in (None, len(self.path.defaults)))
        self.path.launches.append(command)
        waited_for = not self.detached and "--no-wait" not in words
        may_crash = waited_for and self.path.may_crash and self.path.crashed is None
        if may_crash and self.path.ask(f"launch {len(self.path.launches)} crashes", usually=False):
            self.path.crashed = command
            return 1
        return 0

    def _child(self, arguments: list[Text]) -> int | None:
        """Follow `bash -c TEXT` or `bash FILE ARGUMENT...`, given the words after the shell's name."""
        count = next(
            (i for i, argument in enumerate(arguments) if not re.match("-|pipefail$", argument.chars)), len(arguments)
        )
        flags, rest = arguments[:count], arguments[count:]
        scope = self.scope.copy()
        scope.values = {name: items for name, items in scope.values.items() if name in scope.exported}
        scope.arguments = rest[1:]
        shell = Shell(self.world, self.path, scope, detached=self.detached, depth=self.depth)
        shell._set_options([flag for flag in flags if not flag.chars.startswith("--")])
        if wrapped := next((flag[len("--wrap=") :] for flag in flags if flag.chars.startswith("--wrap=")), None):
            rest, shell.options = [wrapped], {"c"}
        if not rest:
            return None
        source = rest[0] if "c" in shell.options else self.path.written.get(rest[0].chars) or self._read(rest[0])
        return self._until(("exit", "return", "break", "continue"), lambda: shell._inline(source))
