"""Estimate a launch's GPU memory, and search for the nearest layout that fits."""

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
USABLE, USABLE_WITHOUT_ACTIVATIONS = 0.9, 0.7  # the fraction of a GPU that an advised layout may fill
MOST_NODES = 4096
_FOOTPRINTS: dict[str | None, Callable[[Any], Footprint]] = {"verl": verl.footprint_of, "skyrl": skyrl.footprint_of}


@dataclass(frozen=True)
class Estimate:
    """The memory that a job needs on its fullest GPU."""

    footprint: Footprint
    model: Architecture | float  # or only a lower bound on its parameters
    device_gb: float | None

    @property
    def is_floor(self) -> bool:
        """Return whether this is a lower bound, because the activations cannot be counted."""
        return not isinstance(self.model, Architecture) or not self.footprint.tokens

    @property
    def phases(self) -> dict[str, Parts]:
        """Return the bytes of each part in each phase."""
        return phases_of(self.footprint, self.model, self.device_gb and self.device_gb * GIB)

    @property
    def peak(self) -> tuple[str, Parts]:
        """Return the name and the parts of the phase that needs the most."""
        return max(self.phases.items(), key=lambda item: total(item[1]))

    @property
    def least(self) -> tuple[str, Parts]:
        """Return the peak that no batch can avoid: without activations, and with only the weights of the engine."""
        return replace(self, footprint=replace(self.footprint, tokens=0, log_prob_tokens=0), device_gb=None).peak

    def share_of_layers_kept(self, usable: float) -> float:
        """Return the share of the layers whose activations would fit in `usable` bytes, to the nearest 5% below."""
        shares = (step / 20 for step in range(20, 0, -1))
        keeping = ((share, replace(self, footprint=replace(self.footprint, recomputed=1 - share))) for share in shares)
        return next((share for share, memory in keeping if total(memory.phases["training"]) <= usable), 0.0)

    def as_dict(self) -> dict[str, Any]:
        """Return the estimate in GB, as the `memory` of `rlpatch check --json`."""

        def in_gb(parts: Parts) -> dict[str, Any]:
            shown = {name: round(parts[name] / GB, 6) for name in PARTS if parts.get(name)}
            return {"peak_gb": round(total(parts) / GB, 6), "parts": shown}

        name, parts = self.peak
        phases = {phase: in_gb(sizes) for phase, sizes in self.phases.items() if total(sizes)}
        return in_gb(parts) | {"phase": name, "phases": phases, "is_floor": self.is_floor, "gpu_gb": self.device_gb}


def footprint_of(job: Job) -> Footprint:
    """Return the settings that decide stock's memory. Raise `UnknownError` if the trainer or layout is unknown."""
    if job.launch.trainer not in _FOOTPRINTS:
        raise UnknownError
    try:
        return _FOOTPRINTS[job.launch.trainer](job)
    except (TypeError, ValueError):  # text in place of a number, which another rule reports
        raise UnknownError from None


def estimate(job: Job) -> Estimate:
    """Return the job's estimate. Raise `UnknownError` if the trainer, the layout or the model's size is unknown."""
    footprint = footprint_of(job)
    try:
        if "logits" in job.launch.patches and job.has_known_workers:
            lean = {name: min(getattr(footprint, name), WITH_PATCH) for name in ("logits_copies", "log_prob_copies")}
            footprint = replace(footprint, entropy_scratch=0, **lean)  # type: ignore[arg-type]
        if "backports" in job.launch.patches:
            footprint = replace(footprint, unmoved_optimizer_bytes=0)
        memory = Estimate(
            footprint, known(lambda: architecture_of(job.model)) or least_parameters(job.model), job.launch.gpu_gb
        )
        total(memory.peak[1])  # so that a value of the wrong type raises here
    except (TypeError, ValueError):
        raise UnknownError from None
    return memory


def device_named_in(text: str) -> float | None:
    """Return the memory in GiB of the GPU that a script's Slurm header asks for, if it names one."""
    for line in re.findall(r"^#SBATCH +(?:--gres|--gpus\S*?|--constraint|-C|-G|--partition|-p)[= ](\S+)", text, re.M):
        if size := re.search(r"(?<![a-z\d])([1-9]\d{1,2})gb?(?![a-z\d])", line.lower()):
            return float(size[1])
        if names := [name for name in re.findall(r"[a-z\d]+", line.lower()) if name in DEVICES]:
            return max(map(DEVICES.__getitem__, names))
    return None


def nearest_that_fits(memory: Estimate, job: Job) -> list[str] | None:
    """Return the overrides that make the job fit, on the fewest GPUs, with the fewest and smallest changes."""
    usable = (USABLE_WITHOUT_ACTIVATIONS if memory.is_floor else USABLE) * (memory.device_gb or 0) * GIB
    before = memory.footprint
    parameters = memory.model.parameters if isinstance(memory.model, Architecture) else memory.model
    training_bytes = 0 if before.lora_rank else before.gradient_bytes + before.optimizer_bytes
    state = 0 if before.streams_state else parameters * (before.weight_bytes + training_bytes)
    for cluster in _cluster_sizes(before):
        resized = replace(before, **cluster)
        if state > usable * resized.gpus:
            continue
        for changes in sorted(_layouts(resized, memory.model, job), key=_effort):
            after = replace(memory, footprint=replace(resized, **changes))
            if total(after.least[1]) <= usable and total(after.peak[1]) <= max(usable, _engine_bytes(after)):
                return [
                    before.keys[name] if name == "recomputed" else f"{before.keys[name]}={value}"
                    for name, value in (cluster | changes).items()
                ]
    return None


def _engine_bytes(memory: Estimate) -> float:
    """Return the rollout engine's allocation. It takes that on any layout, so it is no reason for more GPUs."""
    return (memory.footprint.engine_share + 0.01) * (memory.device_gb or 0) * GIB


def _effort(changes: dict[str, Any]) -> tuple[int, int]:
    return len(changes), sum(changes.values())


def _cluster_sizes(footprint: Footprint) -> Iterator[dict[str, Any]]:
    """Yield changes to the number of GPUs in rising order: none, fuller nodes, then twice the nodes each time."""
    yield {}
    yield from ({"gpus_per_node": count} for count in (2, 4, 8) if count > footprint.gpus_per_node)
    nodes = 2 * footprint.nodes
    while nodes <= MOST_NODES:
        yield ({"gpus_per_node": 8} if footprint.gpus_per_node < 8 else {}) | {"nodes": nodes}
        nodes *= 2


def _layouts(footprint: Footprint, model: Architecture | float, job: Job) -> Iterator[dict[str, Any]]:
    """Yield the changes of parallelism, recomputation and offloading that divide the GPUs, batch and model evenly."""

    def sizes_from(name: str, most: int) -> list[int]:
        current = getattr(footprint, name)
        return [current, *(size for size in (2, 4, 8, 16, 32, 64) if current < size <= most)]

    architecture, samples = model if isinstance(model, Architecture) else None, known(lambda: job.step) or 0
    has_experts = architecture.experts if architecture else footprint.ep > 1 or job.model.is_named_as_moe
    choices: dict[str, list[Any]] = {
        "tp": sizes_from("tp", min(footprint.gpus_per_node, architecture.kv_heads if architecture else 4)),
        "pp": sizes_from("pp", 16 if architecture else 4),
        "ep": sizes_from("ep", 64 if has_experts else 0),
        "engine_tp": sizes_from("engine_tp", footprint.gpus if footprint.engine_share else 0),
        "recomputed": [footprint.recomputed, 1],
        **{name: [getattr(footprint, name), True] for name in ("offloads_weights", "offloads_optimizer")},
    }
    choices = {name: list(dict.fromkeys(options)) for name, options in choices.items() if name in footprint.keys}
    for values in itertools.product(*choices.values()):
        changes = {
            name: value for name, value in zip(choices, values, strict=True) if value != getattr(footprint, name)
        }
        new = replace(footprint, **changes)
        group = new.tp * new.pp * new.cp
        pairs = [(new.gpus, size) for size in (group, new.ep * (new.expert_tp or new.tp) * new.pp, new.engine_tp)]
        pairs.append((samples, max(new.gpus // group, 1)))
        if architecture:
            counts = {
                "tp": architecture.kv_heads,
                "pp": architecture.layers,
                "ep": architecture.experts,
                "engine_tp": architecture.heads,
            }
            pairs += [(count, changes[name]) for name, count in counts.items() if name in changes]
        if not any(count % size for count, size in pairs):
            yield changes
