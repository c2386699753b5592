"""Follow sections of a trainer's config through its source, to find which of their settings a backend reads.

A section starts wherever the code takes it by name, as in `config.actor.optim`. From there it is followed through
assignments, attributes, arguments and return values. Functions and attributes are matched by name alone, so a doubtful
case counts as a read. A section that is unpacked whole, as in `Adam(**optim)`, is not followed: no supported release
does that. The source is parsed and never run. That takes seconds, so `scripts/release_tables.py` does it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Function = ast.FunctionDef | ast.AsyncFunctionDef
Setting = tuple[str, str]  # the names of a section and of a key in it, such as ("optim", "lr")
# What may hold a section: a function's local variable, or by name alone an attribute or a function's result.
Holder = tuple[ast.AST | str, str]
ATTRIBUTE, RESULT = "attribute", "result"


@dataclass(frozen=True)
class _Place:
    """A node of a syntax tree, and what surrounds it."""

    node: ast.AST
    module: ast.Module
    scope: ast.AST  # the outermost function, whose variables its inner functions share
    conditions: tuple[ast.expr, ...]  # all true whenever the node runs


def settings_read(
    modules: Iterable[ast.Module], sections: Iterable[str], classes: Iterable[tuple[str, str]]
) -> dict[Setting, set[str]]:
    """Return the settings that the code reads, each with the switches of its section that every such read is under.

    `classes` pairs a dataclass with the section that it is built from, where no annotation does. Its methods count.
    """
    flow = _Flow(list(modules), set(sections), classes)
    read: dict[Setting, set[str]] = {}
    for place in flow.places:
        for section, name in flow.reads(place.node, place):
            tested = {setting for test in place.conditions for setting in flow.reads(test, place)}
            switches = {switch for owner, switch in tested if owner == section and switch != name}
            read[section, name] = read.get((section, name), switches) & switches
    return read


class _Flow:
    """The sections that each variable, attribute and result in some modules may hold."""

    def __init__(self, modules: list[ast.Module], sections: set[str], classes: Iterable[tuple[str, str]]) -> None:
        self.sections = sections
        self.places = _without_unused_functions([place for tree in modules for place in _places(tree, tree, tree, ())])
        self.holds: dict[Holder, set[str]] = defaultdict(set)
        self.functions: dict[str, list[tuple[ast.AST, list[str]]]] = defaultdict(list)
        self.parameters: dict[str, list[Holder]] = defaultdict(list)
        self.classes: dict[str, ast.ClassDef] = {}
        built_from = list(classes)
        for place in self.places:
            node = place.node
            if isinstance(node, Function):
                self._add_function(node.name, node, place.scope)
            elif isinstance(node, ast.ClassDef):
                self._add_class(node)
            elif isinstance(node, ast.AnnAssign) and _name(node.target) in sections:
                built_from += [(_name(part), _name(node.target)) for part in ast.walk(node.annotation)]
        for class_name, section in built_from:
            self._bind_self(class_name, section)
        moves = [(value, place.scope, holder) for place in self.places for value, holder in self._moves(place)]
        has_spread = True
        while has_spread:
            has_spread = False
            for value, scope, holder in moves:
                if new := self._held_by(value, scope) - self.holds[holder]:
                    self.holds[holder] |= new
                    has_spread = True

    def _add_function(self, name: str, function: Function, scope: ast.AST) -> None:
        scope = function if isinstance(scope, ast.Module) else scope
        arguments = (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)
        names = [argument.arg for argument in arguments if argument.arg not in ("self", "cls")]
        self.functions[name].append((scope, names))
        for parameter in names:
            self.parameters[parameter].append((scope, parameter))

    def _add_class(self, node: ast.ClassDef) -> None:
        self.classes[node.name] = node
        for method in node.body:
            if isinstance(method, Function) and method.name == "__init__":
                self._add_function(node.name, method, method)

    def _bind_self(self, class_name: str, section: str) -> None:
        """Record that `self` is the section, in the methods of a class and of its bases."""
        if node := self.classes.get(class_name):
            for method in node.body:
                self.holds[method, "self"].add(section)
            for base in {_name(base) for base in node.bases} - {class_name}:
                self._bind_self(base, section)

    def _moves(self, place: _Place) -> Iterator[tuple[ast.expr, Holder]]:
        """Yield each value that a node hands on, and what then holds it."""
        node = place.node
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                    if isinstance(part, ast.Name):
                        yield node.value, (place.scope, part.id)
                    elif isinstance(part, ast.Attribute):
                        yield node.value, (ATTRIBUTE, part.attr)
        elif isinstance(node, ast.Return) and node.value and isinstance(place.scope, Function):
            yield node.value, (RESULT, place.scope.name)
        elif isinstance(node, ast.Call):
            yield from self._arguments(node)

    def _arguments(self, call: ast.Call) -> Iterator[tuple[ast.expr, Holder]]:
        """Yield a call's arguments, each with the parameter that gets it."""
        callees = self.functions.get(_name(call.func), [])
        for scope, names in callees:
            yield from ((value, (scope, name)) for value, name in zip(call.args, names, strict=False))
        for keyword in call.keywords:
            if name := keyword.arg:
                # A dataclass, a registry or a `partial` may hand a keyword to anything of that name.
                holders: list[Holder] = [(scope, name) for scope, names in callees if name in names]
                for holder in holders or [(ATTRIBUTE, name), *self.parameters.get(name, [])]:
                    yield keyword.value, holder

    def _held_by(self, node: ast.AST, scope: ast.AST) -> set[str]:
        """Return the sections that an expression may evaluate to."""
        if isinstance(node, ast.Name):
            return self.holds.get((scope, node.id), set())
        if (lookup := _lookup(node)) and (name := _text(lookup[1])):
            return {name} if name in self.sections else self.holds.get((ATTRIBUTE, name), set())
        if isinstance(node, ast.Call):  # it may return its first argument, converted or copied
            converted = self._held_by(node.args[0], scope) if node.args and not lookup else set()
            return converted | self.holds.get((RESULT, _name(node.func)), set())
        if isinstance(node, ast.IfExp):
            return self._held_by(node.body, scope) | self._held_by(node.orelse, scope)
        if isinstance(node, ast.BoolOp | ast.Tuple):
            values = node.elts if isinstance(node, ast.Tuple) else node.values
            return {section for value in values for section in self._held_by(value, scope)}
        return set()

    def reads(self, node: ast.AST, place: _Place) -> list[Setting]:
        """Return the settings that one expression looks up."""
        lookup = _lookup(node)
        if lookup is None or not (sections := self._held_by(lookup[0], place.scope)):
            return []
        if _name(lookup[0]) == "self" and not _text(lookup[1]):
            return []  # a config that goes through its own fields only validates or lists them
        return [(section, name) for section in sections for name in _possible_names(lookup[1], place)]


def _possible_names(name: ast.expr, place: _Place) -> list[str]:
    """Return the texts that a key may be: itself, or those that its loop runs over, or else any in its module."""
    if text := _text(name):
        return [text]
    loops = (node for node in ast.walk(place.scope) if isinstance(node, ast.For | ast.comprehension))
    listed = [loop.iter for loop in loops if _name(name) and _name(loop.target) == _name(name)]
    constants = {_name(node.targets[0]): node.value for node in place.module.body if isinstance(node, ast.Assign)}
    return [text for names in listed for text in _texts(constants.get(_name(names), names))] or _texts(place.module)


def _without_unused_functions(places: list[_Place]) -> list[_Place]:
    """Leave out the plain functions that nothing here uses, such as another backend's in a shared module."""
    used = {_name(child) for place in places for child in ast.iter_child_nodes(place.node)}
    used |= {place.node.name for place in places if isinstance(place.node, ast.alias) and place.node.asname}
    functions = (node for module in {place.module for place in places} for node in module.body)
    unused = {node for node in functions if isinstance(node, Function) and not node.decorator_list}
    unused = {node for node in unused if node.name not in used}
    return [place for place in places if place.scope not in unused]


def _places(node: ast.AST, module: ast.Module, scope: ast.AST, conditions: tuple[ast.expr, ...]) -> Iterator[_Place]:
    """Yield the nodes of a tree that may move or read a section."""
    if isinstance(node, ast.Name | ast.Constant | ast.expr_context):
        return
    yield _Place(node, module, scope, conditions)
    if isinstance(node, Function) and scope is module:
        scope = node
    for child in ast.iter_child_nodes(node):
        tests: list[ast.expr] = []
        if isinstance(node, ast.If) and child in node.body:
            tests = _conjuncts(node.test)
        elif child in (conjuncts := _conjuncts(node) if isinstance(node, ast.BoolOp) else []):
            tests = conjuncts[: conjuncts.index(child)]
        yield from _places(child, module, scope, (*conditions, *tests))


def _conjuncts(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def _lookup(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """Return the object and the name in `a.b`, `a["b"]`, `a.get("b")`, `a.pop("b")` or `getattr(a, "b")`."""
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        return node.value, ast.Constant(node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return node.value, node.slice
    if isinstance(node, ast.Call) and node.args:
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "pop"):
            return node.func.value, node.args[0]
        if _name(node.func) == "getattr" and node.args[1:]:
            return node.args[0], node.args[1]
    return None


def _name(node: ast.AST) -> str:
    """Return `b` for `b` or `a.b`, and an empty string for any other expression."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _text(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _texts(tree: ast.AST) -> list[str]:
    return list(filter(None, map(_text, ast.walk(tree))))
