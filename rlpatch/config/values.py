"""Parse values as a command line spells them: for Hydra, which verl uses, or for OmegaConf, which SkyRL does."""

from __future__ import annotations

import functools
import json
import math
import re
from typing import TYPE_CHECKING, Any

from rlpatch.config.launch import HOLE, UNKNOWN

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

LONGEST = 5000  # characters; Hydra's parser is slow
_WORDS = {"true": True, "false": False, "null": None}


def scalar(text: str) -> object:
    """Return a flag's value, or a plain YAML scalar, as a number, a bool, None or text."""
    if HOLE in text:
        return UNKNOWN
    if re.fullmatch(r"[-+]?(0|[1-9](_?[0-9]){0,30})", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?", text):
        return float(text) if math.isfinite(float(text)) else text
    return _WORDS.get(text.lower(), text)


@functools.lru_cache(4096)
def _override(argument: str) -> Override | None:
    """Return Hydra's parse of a `key=value` argument, or None if Hydra rejects it."""
    from hydra.core.override_parser.overrides_parser import OverridesParser

    try:
        return OverridesParser.create().parse_override(argument)
    except Exception:  # its functions raise errors of any kind
        return None


def hydra_problem(argument: str) -> str | None:
    """Return why Hydra would refuse a `key=value` argument in a single run, or None."""
    if len(argument) > LONGEST:
        return None
    if (override := _override(argument)) is None:
        return "Hydra cannot parse it"
    return "Hydra takes a bare comma for a sweep" if override.is_sweep_override() else None


def parse(text: str, by_hydra: bool = True) -> object:
    """Return the value that the trainer would get for this text. What cannot be parsed stays text."""
    from omegaconf import OmegaConf

    if HOLE in text or len(text) > LONGEST or (not by_hydra and re.search(r"&\w.*\*\w", text, re.S)):
        return UNKNOWN  # the last may be YAML aliases, which can expand without bound
    try:
        values: Any
        if not by_hydra:
            values = OmegaConf.to_container(OmegaConf.from_dotlist([f"key={text}"]))
        elif (override := _override(f"key={text}")) is None or hydra_problem(f"key={text}"):
            values = {"key": text}
        else:
            values = {"key": override.value()}
        return json.loads(json.dumps(values["key"], allow_nan=False), parse_int=scalar)
    except Exception:
        return text.strip()
