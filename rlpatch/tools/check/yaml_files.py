"""Read YAML files as flat settings, and compose the part of Hydra's defaults lists that verl's configs use."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import yaml

from rlpatch.config.launch import CheckError, Setting, sections_of
from rlpatch.config.values import scalar

MOST_VALUES = 50_000
MOST_FILES = 200  # in one composition, so that configs that include one another come to an end
DEEPEST = 40


class TooLargeError(CheckError):
    """A file is valid YAML, but its aliases expand too far."""


def read_yaml(text: str, *, trusted: bool = False) -> dict[str, Setting]:
    """Return a YAML or JSON document's values and line numbers by dotted key.

    Only the nodes are read: no tag is acted on, and aliases are followed within a budget. `trusted` is for a trainer's
    own files.
    """
    # The C parser is ten times as fast, but crashes on deep nesting.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader) if trusted else yaml.SafeLoader
    if text.lstrip().startswith(("{", "[")):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    if re.search(rf"(\[\s*){{{DEEPEST * 5}}}", text):  # the parser takes seconds to find that out
        raise CheckError("it is nested too deeply")
    try:
        root = next(iter(yaml.compose_all(text, loader)), None)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise CheckError(f"{line}YAML syntax error: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise CheckError("it is not YAML, or is nested too deeply") from None
    return dict(_Walk().settings(root, "", 1, 0)) if root else {}


@dataclass
class _Walk:
    """A walk over a YAML tree that stops once it has visited too many values."""

    left: int = MOST_VALUES

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.left -= 1 + (len(node.value) // 200 if isinstance(node, yaml.ScalarNode) else 0)
        if self.left < 0 or depth > DEEPEST:
            limit = f"{MOST_VALUES:,} values or {DEEPEST} levels"
            raise TooLargeError(f"line {node.start_mark.line + 1}: with its YAML aliases expanded, it has over {limit}")

    def settings(self, node: yaml.Node, key: str, line: int, depth: int) -> Iterator[tuple[str, Setting]]:
        """Yield the leaves under `node` by dotted key. Merge keys (`<<`) come first, so explicit keys override them."""
        if not (isinstance(node, yaml.MappingNode) and node.value):
            yield key, Setting(self._value(node, depth), line)
            return
        self._count(node, depth)
        for name, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            if name.value == "<<":
                for merged in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    yield from self.settings(merged, key, line, depth + 1)
            else:
                inner = f"{key}.{self._name(name)}".lstrip(".")
                yield from self.settings(value, inner, name.start_mark.line + 1, depth + 1)

    def _name(self, node: yaml.Node) -> str:
        return str(node.value)[:200] if isinstance(node, yaml.ScalarNode) else "?"

    def _value(self, node: yaml.Node, depth: int) -> object:
        self._count(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child, depth + 1) for child in node.value]
        if isinstance(node, yaml.MappingNode):
            return {self._name(name): self._value(child, depth + 1) for name, child in node.value}
        if node.tag.endswith(":bool"):
            return node.value.lower() in ("true", "yes", "on")
        if node.tag.endswith(":null"):
            return None
        is_quoted = isinstance(node, yaml.ScalarNode) and node.style
        return node.value if is_quoted else scalar(node.value)


def _default_entries(defaults: object) -> Iterator[tuple[str, object]]:
    """Yield a `defaults` list as pairs of group and option. A bare file name has an empty group."""
    for entry in defaults if isinstance(defaults, list) else []:
        if isinstance(entry, dict):
            yield from entry.items()
        elif isinstance(entry, str):
            yield "", entry


@dataclass
class Composition:
    """A Hydra config merged with all that its `defaults` list brings in."""

    read: Callable[[str], dict[str, Setting] | None]  # by its path in the config folder, without `.yaml`
    choices: dict[str, str] = field(default_factory=dict)  # each config group's option
    settings: dict[str, Setting] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    _added: int = 0

    def add(self, name: str, package: str = "") -> "Composition":
        """Merge the config `name` and its defaults under the key `package`, and return this composition."""
        self._added += 1
        config = self.read(name) if self._added < MOST_FILES else None
        if config is None:
            self.missing.append(name)
            return self
        config = {key: setting for key, setting in config.items() if not key.startswith("hydra.")}
        entries = list(_default_entries(config.pop("defaults", Setting([])).value))
        if ("", "_self_") not in entries:
            entries.append(("", "_self_"))
        for group, option in entries:
            if group.startswith("override "):
                self.choices.setdefault(group.split()[-1].lstrip("/"), str(option))
        for group, option in entries:
            if option == "_self_":
                self._merge({f"{package}.{key}".lstrip("."): setting for key, setting in config.items()})
            elif option and not group.startswith("override "):
                for choice in option if isinstance(option, list) else [option]:
                    self._add_entry(posixpath.dirname(name), package, group, str(choice))
        return self

    def _add_entry(self, folder: str, package: str, group: str, option: str) -> None:
        if group:
            group, _, inside = group.partition("@")
            option = self.choices.setdefault(group, option) if group == "model_engine" else option
            inside = inside or ("" if group == "model_engine" else group.strip("/").replace("/", "."))
        else:
            option, _, inside = option.partition("@")
        option = option.replace("${model_engine}", self.choices.get("model_engine", "dp")).removesuffix(".yaml")
        path = posixpath.normpath(posixpath.join("/", folder, group, option)).lstrip("/")
        self.add(path, ".".join(part for part in (package, inside) if part not in ("", "_here_", "_global_")))

    def _merge(self, new: dict[str, Setting]) -> None:
        replaced = {key for key, setting in new.items() if setting.value != {}}
        merged = {key: setting for key, setting in self.settings.items() if replaced.isdisjoint(sections_of(key))} | new
        sections = {section for key in merged for section in sections_of(key)}
        self.settings = {key: setting for key, setting in merged.items() if key not in sections}
