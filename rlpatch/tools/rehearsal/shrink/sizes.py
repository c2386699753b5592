"""Work out a rehearsal's parallel layout and batch sizes from those of the launch."""

import math
from dataclasses import dataclass, replace

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.shrink.settings import Settings

RESPONSE_TOKENS = 24
ENGINE_REQUESTS = 32  # at once, in a real rollout engine
SYNC_MEGABYTES = 128  # the buffer of its weight syncs, which must hold the largest tensor
GROUP_SIZE, MICRO_BATCH = 4, 2
LONGEST_IN_A_BUDGET = 2.5  # sequences
NAMES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
}


@dataclass(frozen=True)
class Parallelism:
    """A job's number of ranks, and its size along each of Megatron's kinds of parallelism."""

    ranks: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    vpp: int = 1

    @classmethod
    def read(cls, settings: Settings, section: str, ranks: int) -> "Parallelism":
        """Return the layout that one section of the config describes."""
        sizes = {short: settings[f"{section}.{name}"] or 1 for short, name in NAMES.items()}
        return cls(ranks, **sizes | {"etp": settings[f"{section}.{NAMES['etp']}"] or sizes["tp"]})

    @property
    def dp(self) -> int:
        """Return the data-parallel size."""
        return self.ranks // (self.tp * self.pp * self.cp)

    @property
    def fits(self) -> bool:
        """Return whether both the dense layers and the experts divide the ranks evenly."""
        return not (self.ranks % (self.tp * self.pp * self.cp) or self.ranks % (self.etp * self.ep * self.pp))

    def shrunk(self) -> "Parallelism":
        """Return a layout with size 2 for each kind of parallelism in use, or more if the experts need the ranks."""
        small = Parallelism(0, **{short: min(getattr(self, short), 2) for short in NAMES})
        dp = min(self.dp, 2)
        while small.tp * small.cp * dp % (small.etp * small.ep):
            if self.dp > 1:
                dp *= 2
            else:
                small = replace(small, tp=2 * small.tp) if self.tp > 1 else replace(small, cp=2 * small.cp)
        return replace(small, ranks=small.tp * small.pp * small.cp * dp)

    def write(self, settings: Settings, section: str) -> None:
        """Cap the sizes in one section of the config at this layout's."""
        for short, name in NAMES.items():
            for key in settings.ending(f".{name}"):
                if key.startswith(section):
                    settings.lower(key, getattr(self, short))

    def validate(self) -> None:
        """Have Megatron raise its own error if this layout does not fit, since shrinking could hide that."""
        if not self.fits:
            import torch.distributed as dist
            from megatron.core import parallel_state
            from torch.testing._internal.distributed.fake_pg import FakeStore

            dist.distributed_c10d.init_process_group("fake", rank=0, world_size=self.ranks, store=FakeStore())
            sizes = {name: getattr(self, short) for short, name in NAMES.items() if short != "vpp"}
            parallel_state.initialize_model_parallel(**sizes)


def shrink_stages(settings: Settings, layers: int) -> None:
    """Fit the pipeline's stages to the small model. An uneven split of the layers stays uneven if it can."""
    for key in settings.ending(".num_layers_in_first_pipeline_stage"):
        settings.set({key: settings[key] and layers - 1})
    for key in settings.ending(".num_layers_in_last_pipeline_stage"):
        settings.set({key: settings[key] and 1})
    for key in filter(settings.__getitem__, settings.ending(".pipeline_model_parallel_layout")):
        settings.set({key: None})
        journal.left_out("The pipeline's custom layout is replaced by an even one.")
    for key in settings.ending(".recompute_num_layers"):
        settings.lower(key, 1)


def spare_stages(settings: Settings, section: str) -> int:
    """Return how many of the embedding and the loss count as a layer when the pipeline is split."""
    keys = settings.ending("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
    return sum(bool(settings[key]) for key in keys if key.startswith(section))


@dataclass(frozen=True)
class Batch:
    """The sizes of a rehearsal's batch."""

    samples: int  # for each prompt
    mini: int  # prompts in an optimizer step
    whole: int  # prompts in a training step

    @classmethod
    def shrunk(cls, samples: int, mini: int, whole: int, dp: int) -> "Batch":
        """Return small sizes that still give an optimizer step two prompts, and each rank two micro-batches."""
        samples = min(2 ** int(math.log2(samples)), GROUP_SIZE)
        prompts = max(2 * GROUP_SIZE, 2 * MICRO_BATCH * dp) // samples
        return cls(samples, prompts, prompts * (2 if whole > mini else 1))


def token_budget(tokens: int, old_longest: int, longest: int, cp: tuple[int, int] = (1, 1)) -> int:
    """Return a budget that holds as many of the longest sequences as the launch's did, up to a few.

    `cp` is the context-parallel size before and after shrinking. It multiplies what a budget holds.
    """
    return math.ceil(min(tokens * cp[0] / old_longest, LONGEST_IN_A_BUDGET) * longest / cp[1])
