"""The layout and the batch of a rehearsal, from those of the launch."""

import math
from dataclasses import dataclass, replace

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.shrink.settings import Settings

RESPONSE_TOKENS = 24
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
    ranks: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    vpp: int = 1

    @classmethod
    def read(cls, settings: Settings, section: str, ranks: int) -> "Parallelism":
        sizes = {short: settings[f"{section}.{name}"] or 1 for short, name in NAMES.items()}
        return cls(ranks, **sizes | {"etp": settings[f"{section}.{NAMES['etp']}"] or sizes["tp"]})

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    @property
    def fits(self) -> bool:
        return not (self.ranks % (self.tp * self.pp * self.cp) or self.ranks % (self.etp * self.ep * self.pp))

    def shrunk(self) -> "Parallelism":
        """Two of each kind that is in use, and more of one where the experts need the ranks."""
        small = Parallelism(0, **{short: min(getattr(self, short), 2) for short in NAMES})
        dp = min(self.dp, 2)
        while small.tp * small.cp * dp % (small.etp * small.ep):
            if self.dp > 1:
                dp *= 2
            else:
                small = replace(small, tp=2 * small.tp) if self.tp > 1 else replace(small, cp=2 * small.cp)
        return replace(small, ranks=small.tp * small.pp * small.cp * dp)

    def write(self, settings: Settings, section: str) -> None:
        for short, name in NAMES.items():
            for key in settings.ending(f".{name}"):
                if key.startswith(section):
                    settings.lower(key, getattr(self, short))

    def let_megatron_judge(self) -> None:
        """Shrinking could make a layout fit that does not. Megatron then raises its own error, for the real sizes."""
        if not self.fits:
            import torch.distributed as dist
            from megatron.core import parallel_state
            from torch.testing._internal.distributed.fake_pg import FakeStore

            dist.distributed_c10d.init_process_group("fake", rank=0, world_size=self.ranks, store=FakeStore())
            sizes = {name: getattr(self, short) for short, name in NAMES.items() if short != "vpp"}
            parallel_state.initialize_model_parallel(**sizes)


def shrink_stages(settings: Settings, layers: int) -> None:
    """An uneven split of the layers stays uneven, where there are enough of them."""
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
    """The embedding and the loss may each count as a layer."""
    keys = settings.ending("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
    return sum(bool(settings[key]) for key in keys if key.startswith(section))


@dataclass(frozen=True)
class Batch:
    samples: int  # for each prompt
    mini: int  # prompts in an optimizer step
    whole: int  # prompts in a training step

    @classmethod
    def shrunk(cls, samples: int, mini: int, whole: int, dp: int) -> "Batch":
        """Each optimizer step has at least two prompts, and two micro-batches on each rank."""
        samples = min(2 ** int(math.log2(samples)), GROUP_SIZE)
        prompts = max(2 * GROUP_SIZE, 2 * MICRO_BATCH * dp) // samples
        return cls(samples, prompts, prompts * (2 if whole > mini else 1))


def token_budget(tokens: int, old_longest: int, longest: int, cp: tuple[int, int] = (1, 1)) -> int:
    """It holds as many of the longest sequences as it did, up to a few. `cp` multiplied it, and does now."""
    return math.ceil(min(tokens * cp[0] / old_longest, LONGEST_IN_A_BUDGET) * longest / cp[1])
