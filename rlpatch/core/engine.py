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
from rlpatch.core.sites import Seam, Site, Upstream
from rlpatch.core.source import declared_parameters, find_release
from rlpatch.core.votes import RefusedError

STEP = "rlpatch.step"


class _UnknownShapeError(Exception):
    pass


@dataclass(frozen=True)
class _Binding:
    owner: Any
    name: str
    original: AnyFunction
    wrapper: AnyFunction


class Engine:
    """On a function with several wrappers, a seam that is later in `nesting` is further out, then a later patch."""

    def __init__(
        self, patches: Sequence[LivePatch[Any]], upstreams: Sequence[Upstream], nesting: Sequence[Seam[Any]] = ()
    ) -> None:
        self.patches, self._upstreams = patches, upstreams
        self._depth = {seam: depth for depth, seam in enumerate(nesting)}
        self._hooks: list[Hook] = []
        self._bindings: list[_Binding] = []
        self._waiting: dict[str, tuple[Upstream, list[tuple[Seam[Any], Site[Any]]]]] = {}

    def start(self) -> None:
        for live in self.patches:
            running[live.patch.name] = live
            try:
                if live.patch.start:
                    live.patch.start(live)
            except Exception as error:
                self._report(live, "start", Outcome(State.FAILED, f"{type(error).__name__} at start: {error}"))
                if live.patch.together:
                    live.turn_off(live.sites["start"].reason)
        for upstream in self._upstreams:
            by_module: dict[str, list[tuple[Seam[Any], Site[Any]]]] = defaultdict(list)
            for seam, site in self._wanted(upstream):
                by_module[site.module].append((seam, site))
            for module, sites in by_module.items():
                self._waiting[module] = (upstream, sites)
        # Rebinding reads every module, so those that are already imported share one pass.
        _rebind(
            [each for name in filter(is_imported, list(self._waiting)) for each in self._bind(name, sys.modules[name])]
        )
        for module in list(self._waiting):
            after_import(module, functools.partial(self._install, module))

    def catch_up(self) -> list[str]:
        """Install on modules that were put in `sys.modules` by hand, and return their names."""
        missed = list(filter(is_imported, list(self._waiting)))
        for name in missed:
            self._install(name, sys.modules[name])
        return missed

    def report_unreached_callers(self) -> None:
        """A site's file that is running, though its module was never imported, was loaded under another name."""
        running_files = tuple(frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        for name, (_, sites) in list(self._waiting.items()):
            if any(file.endswith(f"/{name.replace('.', '/')}.py") for file in running_files):
                reason = f"a copy of {name} is running that was not imported under that name"
                for live, site in ((live, site) for seam, site in sites for live in self._users(seam)):
                    if site.target not in live.sites:  # Ray may have sent its wrapper by value
                        live.sites[site.target] = Outcome(State.UNSUPPORTED, reason)
                        warn_once(f"{live.patch.name} unreached", f"{live.patch.name} cannot act: {reason}")

    def catch_up_main(self) -> None:
        """A module run by `python -m` is never imported under its own name. Call this once it is whole."""
        main = sys.modules["__main__"]
        self._install(getattr(getattr(main, "__spec__", None), "name", ""), main)

    def meet_peers(self) -> None:
        """Refuse the votes that this rank might never reach, so that no other rank waits for it."""
        for live in (each for each in self.patches if each.patch.together):
            if live.why_off:  # perhaps since before there were ranks to tell
                live.turn_off(live.why_off)
            elif (first := live.votes.compare(mine := live.unusable_sites())) != mine:
                text = f"ranks differ in what they cannot patch: {mine or 'nothing'} against {first or 'nothing'}"
                give_up(live, "peers", RefusedError(text))

    def end_step(self) -> None:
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
        self._waiting.clear()
        # A wrapper that someone else has wrapped cannot be removed, so it only passes calls on.
        for hook in (*self._hooks, *(each for live in self.patches for each in live.late_hooks)):
            hook.active = False
        _rebind([_Binding(each.owner, each.name, each.wrapper, each.original) for each in self._bindings])
        for live in self.patches:
            running.pop(live.patch.name, None)
            if live.patch.stop:
                live.patch.stop(live)

    def survey(self) -> None:
        """Find unusable sites from source, so that they are known before a worker imports them."""
        for upstream in self._upstreams:
            release = find_release(upstream)
            for seam, site in self._wanted(upstream) if release else ():
                if release and (problem := release.problem(site)):
                    for live in self._users(seam):
                        if site.target not in live.sites:
                            self._report(live, site.target, Outcome(State.UNSUPPORTED, problem))

    def _wanted(self, upstream: Upstream) -> Iterator[tuple[Seam[Any], Site[Any]]]:
        inner_first = sorted(filter(self._users, upstream.sites), key=lambda seam: self._depth.get(seam, -1))
        return ((seam, site) for seam in inner_first for site in upstream.sites[seam])

    def _users(self, seam: Seam[Any]) -> list[LivePatch[Any]]:
        users = (live for live in self.patches if seam in live.patch.seams)
        return [live for live in users if "start" not in live.sites or seam in live.patch.rescue]

    def _install(self, name: str, module: ModuleType) -> None:
        _rebind(self._bind(name, module))

    def _bind(self, name: str, module: ModuleType) -> list[_Binding]:
        if name not in self._waiting:
            return []
        upstream, sites = self._waiting.pop(name)
        bindings: dict[str, _Binding] = {}
        for seam, site in sites:
            try:
                bindings[site.target] = self._wrap(upstream, seam, site, module, bindings.get(site.target))
                outcome = Outcome(State.APPLIED, "wrapped")
            except _UnknownShapeError as unknown:
                release = find_release(upstream)
                if release and not release.expects(site):
                    continue
                outcome = Outcome(State.UNSUPPORTED, (release and release.problem(site)) or str(unknown))
            except Exception as error:  # this runs inside the trainer's import, which must succeed
                outcome = Outcome(State.FAILED, f"{type(error).__name__} at {site.target}: {error}")
            for live in self._users(seam):
                self._report(live, site.target, outcome)
        self._bindings.extend(bindings.values())
        return list(bindings.values())

    def _wrap(
        self, upstream: Upstream, seam: Seam[Any], site: Site[Any], module: ModuleType, prior: _Binding | None
    ) -> _Binding:
        owner, original = _resolve(site, module)
        parameters = _parameters(original, site, module)
        if mismatch := site.mismatch(parameters.names):
            raise _UnknownShapeError(mismatch)
        wrapper = prior.wrapper if prior else original
        for live in self._users(seam):
            if seam in live.patch.wraps and inspect.iscoroutinefunction(inspect.unwrap(original)):
                raise _UnknownShapeError(f"{site.target} is a coroutine")
            hook = Hook(live, seam, site, parameters, upstream.bypass)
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
    # vars(), not getattr(): an inherited method belongs to some other site.
    owner: Any = module
    for name in site.path[:-1]:
        found = vars(owner).get(name)
        # A decorator such as ray.remote leaves an object whose type derives from the class.
        owner = found if isinstance(found, type) else next((c for c in type(found).__mro__ if c.__name__ == name), None)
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
    everything = inspect.signature(function).parameters.values()
    named = [each for each in everything if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    # A decorator that forgets functools.wraps shows only *args and **kwargs.
    if not named and module.__file__ and (declared := declared_parameters(Path(module.__file__), site.path)):
        return declared
    return Parameters(
        positions={each.name: position for position, each in enumerate(named) if each.kind is not each.KEYWORD_ONLY},
        names=frozenset(each.name for each in named),
        defaults={each.name: each.default for each in named if each.default is not each.empty},
    )


def _rebind(bindings: Sequence[_Binding]) -> None:
    rebind_functions({id(each.original): each.wrapper for each in bindings if not isinstance(each.owner, type)})
    for each in bindings:
        if isinstance(each.owner, type):
            rebind_method(each.owner, each.name, each.original, each.wrapper)
