"""Transformer Engine's FP8 interface. FP8 is always off in a rehearsal."""

import contextlib


def fp8_autocast(enabled: bool = True, **_: object) -> contextlib.AbstractContextManager[None]:
    """Return a context that does nothing, or raise an error if FP8 is asked for."""
    if enabled:
        raise NotImplementedError("the rehearsal has no FP8")
    return contextlib.nullcontext()


def activation_recompute_forward(**_: object) -> contextlib.AbstractContextManager[None]:
    """Return a context that does nothing, since there are no FP8 scales to restore."""
    return contextlib.nullcontext()


class FP8GlobalStateManager:
    """The global FP8 state that Megatron queries."""

    @staticmethod
    def is_fp8_enabled() -> bool:
        """Return False."""
        return False
