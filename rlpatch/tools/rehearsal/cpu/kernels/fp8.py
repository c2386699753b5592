"""FP8 is never on here."""

import contextlib


def fp8_autocast(enabled: bool = True, **_: object) -> contextlib.AbstractContextManager[None]:
    if enabled:
        raise NotImplementedError("the rehearsal has no FP8")
    return contextlib.nullcontext()


def activation_recompute_forward(**_: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


class FP8GlobalStateManager:
    @staticmethod
    def is_fp8_enabled() -> bool:
        return False
