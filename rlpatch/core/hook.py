"""One patch on one function. Whatever goes wrong in the patch, upstream's call runs exactly once."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from rlpatch.core.call import Call, Parameters
from rlpatch.core.errors import RlpatchError, is_out_of_memory
from rlpatch.core.messages import warn_once
from rlpatch.core.outcome import Outcome, State
from rlpatch.core.patch import LivePatch, Patch
from rlpatch.core.sites import Seam, Site
from rlpatch.core.votes import RefusedError

AnyFunction = Callable[..., Any]
Context = AbstractContextManager[Any]

running: dict[str, LivePatch[Any]] = {}  # by name, in this process


@dataclass
class Hook:
    live: LivePatch[Any]
    seam: Seam[Any]
    site: Site[Any]
    parameters: Parameters
    bypass: Callable[[], bool] | None = None
    active: bool = True

    def __reduce__(self) -> tuple[object, ...]:
        # Ray sends some wrappers by value. They must use the receiver's patch, not a copy of this one.
        return _hook_here, (self.live.patch.name, self.seam, self.site, self.parameters, self.bypass, self.active)

    def wrap(self, function: AnyFunction) -> AnyFunction:
        """A plain function, since cloudpickle drops proxy objects. Async stays async."""
        run = self._delegate if self.seam in self.live.patch.wraps else self._surround
        bypass = self.bypass

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (bypass is not None and bypass()) or not self.active or self.live.is_paused:
                return function(*args, **kwargs)
            return (run if self.live.why_off is None else self._without_patch)(function, args, kwargs)

        @functools.wraps(function)
        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(*args, **kwargs)

        return async_wrapper if inspect.iscoroutinefunction(function) else wrapper

    def _call(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call[Any, Any]:
        return Call(function, self.parameters, args, kwargs, self.live, self.site.target, self.site.read)

    def _delegate(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.live.calls += 1
        call = self._call(function, args, kwargs)
        try:
            return self.live.patch.wraps[self.seam](call)
        except Exception as error:
            # Upstream's own error, or one after which running upstream would repeat a collective on this rank alone.
            if call.is_bound or ((call.started or call.was_bound) and not call.finished):
                raise
            self._give_up(error)
        finally:
            call.forget_facts()
        return call.result if call.finished else self._without_patch(function, args, kwargs)

    def _without_patch(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rescue = self.live.patch.rescue.get(self.seam)
        if rescue is None:
            return function(*args, **kwargs)
        call = self._call(function, args, kwargs)
        try:
            return rescue(call)
        finally:
            call.forget_facts()

    def _surround(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.live.calls += 1
        call, failed = self._call(function, args, kwargs), False
        try:
            context = self.live.patch.around[self.seam](call)
            if context is not None:
                context.__enter__()
        except Exception as error:
            if call.is_bound:
                raise
            self._give_up(error)
            context, failed = None, True
        if context is None:
            return self._without_patch(function, args, kwargs) if failed else function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self._leave(call, context, error)
            raise
        # Judged by the result: a decorator such as torch.no_grad() hides that a function is async.
        if inspect.iscoroutine(result):
            return self._leave_after(call, result, context)
        self._leave(call, context, None)
        return result

    async def _leave_after(self, call: Call[Any, Any], pending: Awaitable[Any], context: Context) -> Any:
        try:
            result = await pending
        except BaseException as error:
            self._leave(call, context, error)
            raise
        self._leave(call, context, None)
        return result

    def _leave(self, call: Call[Any, Any], context: Context, raised: BaseException | None) -> None:
        try:
            context.__exit__(type(raised) if raised else None, raised, raised.__traceback__ if raised else None)
        except Exception as error:
            if raised is None and call.is_bound:
                raise
            if raised is None:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        give_up(self.live, self.site.target, error)
        self.active = self.live.patch.together  # such a patch is off as a whole, but for its rescues


def wrap_late(live: LivePatch[Any], seam: Seam[Any], site: Site[Any], function: AnyFunction) -> AnyFunction:
    """For a function of one batch that exists only as an object's attribute. Each site is wrapped once."""
    if seam not in live.patch.seams or any(
        (each.seam, each.site.target) == (seam, site.target) for each in live.late_hooks
    ):
        return function
    live.late_hooks.append(hook := Hook(live, seam, site, Parameters({"batch": 0}, frozenset({"batch"}))))
    return hook.wrap(function)


def give_up(live: LivePatch[Any], where: str, error: Exception) -> None:
    # Only one rank may have run out of memory: it must stop, not turn to other collectives than its peers'.
    if isinstance(error, RlpatchError) or is_out_of_memory(error):
        raise error
    reason = str(error) if isinstance(error, RefusedError) else f"{type(error).__name__} at {where}: {error}"
    live.fail(where, reason)
    name, extent = live.patch.name, "" if live.patch.together else " at that function"
    warn_once(f"{name} failed", f"{name} failed and is off{extent}; training goes on ({reason})")


def _hook_here(
    patch: str,
    seam: Seam[Any],
    site: Site[Any],
    parameters: Parameters,
    bypass: Callable[[], bool] | None,
    active: bool,
) -> Hook:
    live = running.get(patch)
    if live is None or not active:
        return Hook(LivePatch(Patch(patch)), seam, site, parameters, bypass, active=False)
    live.sites.setdefault(site.target, Outcome(State.APPLIED, "wrapped"))
    return Hook(live, seam, site, parameters, bypass)
