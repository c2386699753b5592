"""A launch's memory, and the nearest layout that fits."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlpatch.config.lookup import UnknownError, known
from rlpatch.job import Job
from rlpatch.tools.architecture import Architecture, architecture_of, least_parameters
from rlpatch.tools.check.logits import GB, WITH_PATCH
from rlpatch.tools.check.memory.footprint import Footprint
from rlpatch.tools.check.memory.phases import PARTS, Parts, phases_of, total
from rlpatch.tools.check.skyrl import footprint as skyrl
from rlpatch.tools.check.verl import footprint as verl

GIB = 1 << 30
# In the GB that they are sold by, which are GiB. Where a name has several sizes, the largest.
DEVICES = {"b300": 288, "b200": 180, "h200": 141, "h100": 80, "h800": 80, "h20": 96, "a100": 80, "a800": 80}
DEVICES |= {"l40s": 48, "l40": 48, "a40": 48, "a6000": 48, "v100": 32, "4090": 24, "3090": 24, "mi300x": 192}
HEADROOM = {True: 0.9, False: 0.7}  # of the device, in a layout that is advised; by whether activations are counted
MOST_NODES = 4096
_FOOTPRINTS: dict[str | None, Callable[[Any], Footprint]] = {"verl": verl.footprint_of, "skyrl": skyrl.footprint_of}


@dataclass(frozen=True)
class Estimate:
    footprint: Footprint
    model: Architecture | float  # or only a floor under its parameters
    device_gb: float | None

    @property
    def is_floor(self) -> bool:
        return not isinstance(self.model, Architecture) or not self.footprint.tokens

    @property
    def phases(self) -> dict[str, Parts]:
        return phases_of(self.footprint, self.model, self.device_gb and self.device_gb * GIB)

    @property
    def peak(self) -> tuple[str, Parts]:
        return max(self.phases.items(), key=lambda item: total(item[1]))

    @property
    def least(self) -> tuple[str, Parts]:
        """What no batch can be without: no activations, and of the engine only its weights."""
        return replace(self, footprint=replace(self.footprint, tokens=0, log_prob_tokens=0), device_gb=None).peak

    def as_dict(self) -> dict[str, Any]:
        def in_gb(parts: Parts) -> dict[str, Any]:
            shown = {name: round(parts[name] / GB, 6) for name in PARTS if parts.get(name)}
            return {"peak_gb": round(total(parts) / GB, 6), "parts": shown}

        name, parts = self.peak
        phases = {name: in_gb(each) for name, each in self.phases.items() if total(each)}
        return in_gb(parts) | {"phase": name, "phases": phases, "is_floor": self.is_floor, "gpu_gb": self.device_gb}


def estimate(job: Job) -> Estimate:
    if job.launch.trainer not in _FOOTPRINTS:
        raise UnknownError
    try:
        footprint = _FOOTPRINTS[job.launch.trainer](job)
        if "logits" in job.launch.patches and job.has_known_workers:
            lean = {name: min(getattr(footprint, name), WITH_PATCH) for name in ("logits_copies", "log_prob_copies")}
            footprint = replace(footprint, entropy_scratch=0, **lean)  # type: ignore[arg-type]
        found = Estimate(
            footprint, known(lambda: architecture_of(job.model)) or least_parameters(job.model), job.launch.gpu_gb
        )
        total(found.peak[1])
    except (TypeError, ValueError):  # text in place of a number, which another rule reports
        raise UnknownError from None
    return found


def device_named_in(text: str) -> float | None:
    """By a Slurm header."""
    for line in re.findall(r"^#SBATCH +(?:--gres|--gpus\S*?|--constraint|-C|-G|--partition|-p)[= ](\S+)", text, re.M):
        if size := re.search(r"(?<![a-z\d])([1-9]\d{1,2})gb?(?![a-z\d])", line.lower()):
            return float(size[1])
        if names := [name for name in re.findall(r"[a-z\d]+", line.lower()) if name in DEVICES]:
            return max(map(DEVICES.__getitem__, names))
    return None


def nearest_that_fits(found: Estimate, job: Job) -> list[str] | None:
    """The settings to change: for the fewest GPUs, the fewest of them, and the least splitting."""
    room = HEADROOM[not found.is_floor] * (found.device_gb or 0) * GIB
    before = found.footprint
    parameters = found.model.parameters if isinstance(found.model, Architecture) else found.model
    trained = (before.gradient_bytes + before.optimizer_bytes) * (not before.lora_rank)
    state = parameters * (before.weight_bytes + trained) * (not before.streams_state)
    for machines in (each for each in _machines(before) if state <= room * replace(before, **each).gpus):
        for changes in sorted(_layouts(replace(before, **machines), found.model, job), key=_effort):
            after = replace(found, footprint=replace(before, **machines | changes))
            if total(after.least[1]) <= room and total(after.peak[1]) <= max(room, _engine(after)):
                return [
                    before.keys[name] if name == "recomputed" else f"{before.keys[name]}={value}"
                    for name, value in (machines | changes).items()
                ]
    return None


def _engine(found: Estimate) -> float:
    """An engine takes its share whatever the layout, so a high share alone is no reason for more GPUs."""
    return (found.footprint.engine_share + 0.01) * (found.device_gb or 0) * GIB


def _effort(changes: dict[str, Any]) -> tuple[int, int]:
    return len(changes), sum(changes.values())


def _machines(job: Footprint) -> Iterator[dict[str, Any]]:
    yield {}
    yield from ({"gpus_per_node": count} for count in (2, 4, 8) if count > job.gpus_per_node)
    nodes = 2 * job.nodes
    while nodes <= MOST_NODES:
        yield ({"gpus_per_node": 8} if job.gpus_per_node < 8 else {}) | {"nodes": nodes}
        nodes *= 2


def _layouts(job: Footprint, model: Architecture | float, launch: Job) -> Iterator[dict[str, Any]]:
    def from_own(name: str, most: int) -> list[int]:
        own = getattr(job, name)
        return [own, *(size for size in (2, 4, 8, 16, 32, 64) if own < size <= most)]

    shape, rows = model if isinstance(model, Architecture) else None, known(lambda: launch.step) or 0
    has_experts = shape.experts if shape else job.ep > 1 or launch.model.is_named_as_moe
    choices: dict[str, list[Any]] = {
        "tp": from_own("tp", min(job.gpus_per_node, shape.kv_heads if shape else 4)),
        "pp": from_own("pp", 16 if shape else 4),
        "ep": from_own("ep", 64 * bool(has_experts)),
        "engine_tp": from_own("engine_tp", job.gpus if job.engine_share else 0),
        "recomputed": [job.recomputed, 1],
        **{name: [getattr(job, name), True] for name in ("offloads_weights", "offloads_optimizer")},
    }
    choices = {name: list(dict.fromkeys(each)) for name, each in choices.items() if name in job.keys}
    for values in itertools.product(*choices.values()):
        changes = {name: value for name, value in zip(choices, values, strict=True) if value != getattr(job, name)}
        new = replace(job, **changes)
        group = new.tp * new.pp * new.cp
        pairs = [(new.gpus, each) for each in (group, new.ep * (new.expert_tp or new.tp) * new.pp, new.engine_tp)]
        pairs.append((rows, max(new.gpus // group, 1)))
        if shape:
            counts = {"tp": shape.kv_heads, "pp": shape.layers, "ep": shape.experts, "engine_tp": shape.heads}
            pairs += [(count, changes[name]) for name, count in counts.items() if name in changes]
        if not any(count % size for count, size in pairs):
            yield changes
