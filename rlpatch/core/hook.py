"""The wrapper that runs one handler on one function. Whatever goes wrong in the handler, upstream runs exactly once."""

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
from rlpatch.core.sites import HookPoint, Seam, Site
from rlpatch.core.votes import RefusedError

AnyFunction = Callable[..., Any]
Context = AbstractContextManager[Any]

running: dict[str, LivePatch[Any]] = {}  # by name, in this process


@dataclass
class Hook:
    """One patch's handler at one upstream function."""

    live: LivePatch[Any]
    point: HookPoint  # the handler's key in the patch's tables
    site: Site[Any]
    parameters: Parameters
    bypass: Callable[[], bool] | None = None
    active: bool = True

    def __reduce__(self) -> tuple[object, ...]:
        # Ray sends some wrappers by value. They must use the receiver's patch, not a copy of this one.
        return _hook_here, (self.live.patch.name, self.point, self.site, self.parameters, self.bypass, self.active)

    def wrap(self, function: AnyFunction) -> AnyFunction:
        """Return the wrapper for `function`, which is async if that is.

        It is a plain function, since cloudpickle drops proxy objects.
        """
        run = self._delegate if self.point in self.live.patch.wraps else self._surround
        bypass = self.bypass

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (bypass is not None and bypass()) or not self.active or self.live.is_paused:
                return function(*args, **kwargs)
            if self.live.why_off is not None:
                return self._without_patch(function, args, kwargs)
            return run(function, args, kwargs)

        @functools.wraps(function)
        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(*args, **kwargs)

        return async_wrapper if inspect.iscoroutinefunction(function) else wrapper

    def _call(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call[Any, Any]:
        return Call(function, self.parameters, args, kwargs, self.live, self.site.target, self.site.read)

    def _delegate(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a handler from `Patch.wraps`."""
        self.live.calls += 1
        call = self._call(function, args, kwargs)
        try:
            return self.live.patch.wraps[self.point](call)
        except Exception as error:
            # Upstream's own error, or one after which running upstream would repeat a collective on this rank alone.
            if call.must_raise or ((call.started or call.is_committed) and not call.finished):
                raise
            self._give_up(error)
        finally:
            call.forget_facts()
        return call.result if call.finished else self._without_patch(function, args, kwargs)

    def _without_patch(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run upstream's function with the patch off, through its handler in `Patch.fallback` if it has one."""
        fallback = self.live.patch.fallback.get(self.point)
        if fallback is None:
            return function(*args, **kwargs)
        call = self._call(function, args, kwargs)
        try:
            return fallback(call)
        finally:
            call.forget_facts()

    def _surround(self, function: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the function inside a handler from `Patch.around`."""
        self.live.calls += 1
        call, failed = self._call(function, args, kwargs), False
        try:
            context = self.live.patch.around[self.point](call)
            if context is not None:
                context.__enter__()
        except Exception as error:
            if call.must_raise:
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
            result = call.result = await pending
        except BaseException as error:
            self._leave(call, context, error)
            raise
        self._leave(call, context, None)
        return result

    def _leave(self, call: Call[Any, Any], context: Context, raised: BaseException | None) -> None:
        try:
            context.__exit__(type(raised) if raised else None, raised, raised.__traceback__ if raised else None)
        except Exception as error:
            if raised is None and call.must_raise:
                raise
            if raised is None:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        give_up(self.live, self.site.target, error)
        self.active = (
            self.live.patch.is_collective
        )  # such a patch is now off as a whole, and `Patch.fallback` must still run


def wrap_attribute(live: LivePatch[Any], seam: Seam[Any], site: Site[Any], owner: object) -> None:
    """Wrap a function that exists only as an attribute of `owner`, and takes one batch. A second call does nothing."""
    is_wrapped = any((hook.point, hook.site.target) == (seam, site.target) for hook in live.late_hooks)
    if seam in live.patch.hook_points and not is_wrapped:
        hook, name = Hook(live, seam, site, Parameters({"batch": 0}, frozenset({"batch"}))), site.path[-1]
        live.late_hooks.append(hook)
        setattr(owner, name, hook.wrap(getattr(owner, name)))


def give_up(live: LivePatch[Any], where: str, error: Exception) -> None:
    """Record a handler's error and warn once, or raise it if the job must stop."""
    # Only one rank may have run out of memory: it must stop, not turn to other collectives than its peers'.
    if isinstance(error, RlpatchError) or is_out_of_memory(error):
        raise error
    reason = str(error) if isinstance(error, RefusedError) else f"{type(error).__name__} at {where}: {error}"
    live.fail(where, reason)
    name, extent = live.patch.name, "" if live.patch.is_collective else " at that function"
    warn_once(f"{name} failed", f"{name} failed and is off{extent}; training goes on ({reason})")


def _hook_here(
    patch: str,
    point: HookPoint,
    site: Site[Any],
    parameters: Parameters,
    bypass: Callable[[], bool] | None,
    active: bool,
) -> Hook:
    """Rebuild an unpickled hook on the patch that runs in this process, or as a no-op if there is none."""
    live = running.get(patch)
    if live is None or not active:
        return Hook(LivePatch(Patch(patch)), point, site, parameters, bypass, active=False)
    live.sites.setdefault(site.target, Outcome(State.APPLIED, "wrapped"))
    return Hook(live, point, site, parameters, bypass)
