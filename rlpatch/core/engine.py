"""Install patches as their targets are imported, say what became of them, and take them out again."""

import functools
import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpatch.core.bindings import rebind_functions, rebind_method
from rlpatch.core.call import Parameters
from rlpatch.core.hook import AnyFunction, Hook, give_up, running
from rlpatch.core.imports import after_import, is_imported
from rlpatch.core.messages import warn_once
from rlpatch.core.outcome import TROUBLE, Outcome, State
from rlpatch.core.patch import LivePatch
from rlpatch.core.sites import HookPoint, Seam, Site, Upstream
from rlpatch.core.source import declared_parameters, find_release
from rlpatch.core.votes import RefusedError

STEP = "rlpatch.step"


class _UnknownShapeError(Exception):
    """The target is missing, or is not the kind of function that its site describes."""


@dataclass(frozen=True)
class _Binding:
    owner: Any
    name: str
    original: AnyFunction
    wrapper: AnyFunction


class Engine:
    """Installs a set of patches in this process.

    Where a function has several wrappers, those that name it directly are innermost, and the seams follow in the order
    of `nesting`. At the same seam or site, a later patch is further out.
    """

    def __init__(
        self, patches: Sequence[LivePatch[Any]], upstreams: Sequence[Upstream], nesting: Sequence[Seam[Any]] = ()
    ) -> None:
        self.patches, self._upstreams = patches, upstreams
        self._depth = {seam: depth for depth, seam in enumerate(nesting)}
        self._hooks: list[Hook] = []
        self._bindings: list[_Binding] = []
        self._waiting: dict[str, tuple[Upstream, list[tuple[HookPoint, Site[Any]]]]] = {}

    def start(self) -> None:
        """Start the patches, wrap the modules that are already imported, and watch for the others."""
        for live in self.patches:
            running[live.patch.name] = live
            try:
                if live.patch.start:
                    live.patch.start(live)
            except Exception as error:
                self._report(live, "start", Outcome(State.FAILED, f"{type(error).__name__} at start: {error}"))
                if live.patch.is_collective:
                    live.turn_off(live.sites["start"].reason)
        for upstream in self._upstreams:
            by_module: dict[str, list[tuple[HookPoint, Site[Any]]]] = defaultdict(list)
            for point, site in self._wanted(upstream):
                by_module[site.module].append((point, site))
            for module, sites in by_module.items():
                self._waiting[module] = (upstream, sites)
        # Rebinding reads every module, so those that are already imported share one pass.
        imported = list(filter(is_imported, self._waiting))
        _rebind([binding for name in imported for binding in self._bind(name, sys.modules[name])])
        for module in list(self._waiting):
            after_import(module, functools.partial(self._install, module))

    def catch_up(self) -> list[str]:
        """Install on modules that were put in `sys.modules` by hand, and return their names."""
        missed = list(filter(is_imported, list(self._waiting)))
        for name in missed:
            self._install(name, sys.modules[name])
        return missed

    def report_unreached_callers(self) -> None:
        """Warn about target modules on the call stack that were loaded under another name, and so run unpatched."""
        running_files = tuple(frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        for name, (_, sites) in list(self._waiting.items()):
            if any(file.endswith(f"/{name.replace('.', '/')}.py") for file in running_files):
                reason = f"a copy of {name} is running that was not imported under that name"
                for live, site in ((live, site) for point, site in sites for live in self._users(point)):
                    if site.target not in live.sites:  # Ray may have sent its wrapper by value
                        live.sites[site.target] = Outcome(State.UNSUPPORTED, reason)
                        warn_once(f"{live.patch.name} unreached", f"{live.patch.name} cannot act: {reason}")

    def catch_up_main(self) -> None:
        """Wrap the module that `python -m` runs, which is never imported by name. Call this once it is defined."""
        main = sys.modules["__main__"]
        self._install(getattr(getattr(main, "__spec__", None), "name", ""), main)

    def meet_peers(self) -> None:
        """Check that all ranks wrapped the same functions, and turn off a patch whose votes some might never reach."""
        for live in self.patches:
            if not live.patch.is_collective:
                continue
            if live.why_off:  # perhaps since before there were ranks to tell
                live.turn_off(live.why_off)
            elif (first := live.votes.compare(mine := live.unusable_sites())) != mine:
                text = f"ranks differ in what they cannot patch: {mine or 'nothing'} against {first or 'nothing'}"
                give_up(live, "peers", RefusedError(text))

    def end_step(self) -> None:
        """Tell the patches that the user's own training loop has ended a step."""
        for live in self.patches:
            known = live.sites.get(STEP)
            if live.patch.on_step and "start" not in live.sites and not (known and known.state is State.FAILED):
                live.calls += 1
                live.sites[STEP] = Outcome(State.APPLIED, "called")
                try:
                    live.patch.on_step(live)
                except Exception as error:
                    give_up(live, STEP, error)

    def stop(self) -> None:
        """Restore the original functions, and stop the patches."""
        self._waiting.clear()
        # A wrapper that someone else has wrapped cannot be removed, so it only passes calls on.
        for hook in (*self._hooks, *(late for live in self.patches for late in live.late_hooks)):
            hook.active = False
        _rebind([_Binding(done.owner, done.name, done.wrapper, done.original) for done in self._bindings])
        for live in self.patches:
            running.pop(live.patch.name, None)
            if live.patch.stop:
                live.patch.stop(live)

    def survey(self) -> None:
        """Find unusable sites from source, so that they are known before a worker imports them."""
        for upstream in self._upstreams:
            if (release := find_release(upstream)) is None:
                continue
            for point, site in self._wanted(upstream):
                if problem := release.problem(site):
                    for live in self._users(point):
                        if site.target not in live.sites:
                            self._report(live, site.target, Outcome(State.UNSUPPORTED, problem))

    def _wanted(self, upstream: Upstream) -> Iterator[tuple[HookPoint, Site[Any]]]:
        """Yield the package's functions that some patch wraps, in the order of their wrappers from the inside out."""
        points = dict.fromkeys(point for live in self.patches for point in live.patch.hook_points)
        direct = [point for point in points if isinstance(point, Site)]
        seams = sorted(upstream.sites, key=lambda listed: self._depth.get(listed, -1))
        inner_first: list[HookPoint] = [*direct, *seams]
        return ((point, site) for point in inner_first if self._users(point) for site in upstream.sites_at(point))

    def _users(self, point: HookPoint) -> list[LivePatch[Any]]:
        """Return the patches that wrap this point. One that failed to start keeps only `Patch.fallback`."""
        users = (live for live in self.patches if point in live.patch.wraps or point in live.patch.around)
        return [live for live in users if "start" not in live.sites or point in live.patch.fallback]

    def _install(self, name: str, module: ModuleType) -> None:
        _rebind(self._bind(name, module))

    def _bind(self, name: str, module: ModuleType) -> list[_Binding]:
        """Make the wrappers for one module's sites, and record each site's outcome."""
        if name not in self._waiting:
            return []
        upstream, sites = self._waiting.pop(name)
        bindings: dict[str, _Binding] = {}
        for point, site in sites:
            try:
                bindings[site.target] = self._wrap(upstream, point, site, module, bindings.get(site.target))
                outcome = Outcome(State.APPLIED, "wrapped")
            except _UnknownShapeError as unknown:
                release = find_release(upstream)
                if release and not release.expects(site):
                    continue
                outcome = Outcome(State.UNSUPPORTED, (release and release.problem(site)) or str(unknown))
            except Exception as error:  # this runs inside the trainer's import, which must succeed
                outcome = Outcome(State.FAILED, f"{type(error).__name__} at {site.target}: {error}")
            for live in self._users(point):
                self._report(live, site.target, outcome)
        self._bindings.extend(bindings.values())
        return list(bindings.values())

    def _wrap(
        self, upstream: Upstream, point: HookPoint, site: Site[Any], module: ModuleType, prior: _Binding | None
    ) -> _Binding:
        owner, original = _resolve(site, module)
        parameters = _parameters(original, site, module)
        if mismatch := site.mismatch(parameters.names):
            raise _UnknownShapeError(mismatch)
        wrapper = prior.wrapper if prior else original
        for live in self._users(point):
            if point in live.patch.wraps and inspect.iscoroutinefunction(inspect.unwrap(original)):
                raise _UnknownShapeError(f"{site.target} is a coroutine")
            hook = Hook(live, point, site, parameters, upstream.bypass)
            self._hooks.append(hook)
            wrapper = hook.wrap(wrapper)
        return _Binding(owner, site.path[-1], original, wrapper)

    def _report(self, live: LivePatch[Any], where: str, outcome: Outcome) -> None:
        known = live.sites.get(where)
        if known is None or known.state is not State.FAILED:
            live.sites[where] = outcome
        if outcome.state in TROUBLE and not live.required:
            name = live.patch.name
            text = f"{name} is {outcome.state}: {outcome.reason}. Training goes on without that part."
            warn_once(f"{name} {outcome.state}", text)


def _resolve(site: Site[Any], module: ModuleType) -> tuple[Any, AnyFunction]:
    """Return the class or module that defines a site's function, and that function."""
    # vars(), not getattr(): an inherited method belongs to some other site.
    owner: Any = module
    for name in site.path[:-1]:
        owner = vars(owner).get(name)
        if not isinstance(owner, type):
            # A decorator such as ray.remote leaves an object whose type derives from the class.
            owner = next((base for base in type(owner).__mro__ if base.__name__ == name), None)
        if owner is None:
            raise _UnknownShapeError(f"{site.module} has no class {name}")
    function = vars(owner).get(site.path[-1])
    if not inspect.isfunction(function):
        raise _UnknownShapeError(f"{site.target} is {'missing' if function is None else 'not a plain function'}")
    body = inspect.unwrap(function)
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise _UnknownShapeError(f"{site.target} is a generator")
    return owner, function


def _parameters(function: AnyFunction, site: Site[Any], module: ModuleType) -> Parameters:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = [param for param in inspect.signature(function).parameters.values() if param.kind not in variadic]
    # A decorator that forgets functools.wraps shows only *args and **kwargs.
    if not named and module.__file__ and (declared := declared_parameters(Path(module.__file__), site.path)):
        return declared
    return Parameters(
        positions={
            param.name: position for position, param in enumerate(named) if param.kind is not param.KEYWORD_ONLY
        },
        names=frozenset(param.name for param in named),
        defaults={param.name: param.default for param in named if param.default is not param.empty},
    )


def _rebind(bindings: Sequence[_Binding]) -> None:
    functions = [binding for binding in bindings if not isinstance(binding.owner, type)]
    rebind_functions({id(binding.original): binding.wrapper for binding in functions})
    for binding in bindings:
        if isinstance(binding.owner, type):
            rebind_method(binding.owner, binding.name, binding.original, binding.wrapper)
