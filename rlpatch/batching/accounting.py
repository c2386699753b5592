"""Count what the pipeline did, for its flags' status and for the run record."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rlpatch.batching.interfaces import LayerKeeper, SampleInfo
from rlpatch.batching.objections import Objections
from rlpatch.batching.planner import Layout, Plan, PlanOptions
from rlpatch.planning import cost
from rlpatch.telemetry import recorder, savings


@dataclass
class History:
    """Running totals for one kind of pass on this rank."""

    objections: Objections = field(default_factory=Objections)  # of the latest pass
    dp_size: int = 1
    may_be_packed: bool = False
    samples: int = 0
    dropped: int = 0  # those without a backward pass
    masked: int = 0  # those of them that had an empty loss mask
    tokens: int = 0  # that went into the model while prefixes were shared
    computed: int = 0
    stock_micro_batches: int = 0  # where they have a set number of samples
    micro_batches: int = 0
    fullest: float = 0.0  # the largest micro-batch, as a fraction of the token budget
    # The slowest rank's work over the mean in the latest pass: in stock, and as it ran.
    imbalance: tuple[float, float] | None = None
    bytes_sent: int = 0
    most_growth: float = 0.0  # the largest micro-batch over stock's largest
    recomputes_layers: bool = False
    checkpoints: int = 0  # see `LayerKeeper`
    avoided_checkpoints: int = 0
    most_kept: int = 0  # bytes


@dataclass(frozen=True)
class PassReport:
    """The plan and the timings of one finished pass."""

    plan: Plan
    options: PlanOptions
    samples: Sequence[SampleInfo]
    rank: int
    token_budget: int | None
    shared_tokens: int  # that this rank did not compute again
    keeper: LayerKeeper | None
    seconds: float
    overhead_seconds: float  # planning, and passing samples around

    def add_to(self, history: History) -> None:
        """Count the pass in the history, and in the run record."""
        plan, timeline = self.plan, recorder.current().timeline
        prefix = "" if self.options.training else "log_prob_"
        local = [number for number in self._local_samples(plan.stock) if not self.samples[number].is_filler]
        dropped = [number for number in local if number not in plan.main.rank_of]
        history.samples, history.dropped = history.samples + len(local), history.dropped + len(dropped)
        history.masked += sum(self.samples[number].is_masked for number in dropped)
        timeline.count(
            f"{prefix}tokens",
            self._tokens(self._local_samples(plan.main)) - self._tokens(self._local_samples(plan.stock)),
        )
        if self.options.may_add_fillers:
            timeline.count("rows", len(local))
            timeline.count("skipped_rows", len(dropped))
            timeline.count("skipped_tokens", self._tokens(dropped))
        if self.options.share_prefixes or self.shared_tokens:
            timeline.count(f"{prefix}shared_tokens", self.shared_tokens)
        if self.options.minimize_count:
            if self.token_budget:
                history.fullest = max(history.fullest, max(plan.main.sizes[self.rank]) / self.token_budget)
            else:
                history.stock_micro_batches += len(plan.stock.ranks[0])
                history.micro_batches += sum(len(layout.ranks[0]) for layout in plan.layouts)
        growth = max(max(map(max, layout.sizes)) for layout in plan.layouts) / max(map(max, plan.stock.sizes))
        history.most_growth = max(history.most_growth, growth)
        if keeper := self.keeper:
            history.checkpoints += keeper.checkpoints
            history.avoided_checkpoints += keeper.avoided
            history.most_kept = max([history.most_kept, *(kept.in_flight for kept in keeper.kept.values())])
        if self.options.rebalance:
            before, after = plan.stock.loads(), plan.loads()
            history.imbalance = max(before) / fmean(before), max(after) / fmean(after)
            for name, loads in zip(savings.LOADS[self.options.training], (before, after), strict=True):
                timeline.count(f"{name}_most", round(max(loads)))
                timeline.count(f"{name}_mean", round(fmean(loads)))
        for name, seconds in self._savings().items():
            if seconds:
                timeline.count(savings.count_name(name), round(1e6 * seconds))

    def _local_samples(self, layout: Layout) -> list[int]:
        return [number for numbers in layout.ranks[self.rank] for number in numbers]

    def _tokens(self, numbers: list[int]) -> int:
        return sum(self.samples[number].length for number in numbers)

    def _work(self, layout: Layout | None) -> float:
        """Return this rank's work in a schedule, in tokens, if each sample were computed whole."""
        samples = [self.samples[number] for number in self._local_samples(layout)] if layout else []
        patches = sum(sample.num_image_patches for sample in samples)
        work = cost.work((sample.length for sample in samples), self.options.crossover)
        return sum(work) + self.options.image_patch_cost * patches

    def _savings(self) -> dict[str, float]:
        """Return the modelled seconds that each flag saved in this pass."""
        plan, keeper = self.plan, self.keeper
        main, forward_only = self._work(plan.main), self._work(plan.forward_only)
        real = sum(sample.length for sample in self.samples if not sample.is_filler)
        run = sum(self._tokens(list(layout.rank_of)) for layout in plan.layouts)  # `skip.sample` leaves some out
        before, after = plan.stock.loads(), plan.loads()
        work = cost.PassWork(
            main=main,
            forward_only=forward_only,
            stock=(main + forward_only) * max(real, 1) / max(run, 1),
            shared=min(self.shared_tokens / (main + forward_only), 1) if main + forward_only else 0,
            micro_batches=(len(plan.main.ranks[0]), len(plan.forward_only.ranks[0]) if plan.forward_only else 0),
            stock_micro_batches=len(plan.stock.ranks[0]),
            token_s=self.seconds / max(after[self.rank], 1),
            recomputes=bool(keeper and keeper.checkpoints),
            avoided=keeper.avoided / max(keeper.checkpoints, 1) if keeper else 0,
            balancing=max(before) / fmean(before) * fmean(after) / max(after) if self.options.rebalance else 1.0,
        )
        saved = cost.savings(self.seconds, work.speedups())
        if self.options.training:
            saved[savings.STOCK_TRAINING] = self.seconds + sum(saved.values())
        ahead = self.seconds * (1 - after[self.rank] / max(after))
        return saved | {savings.OWN: -self.overhead_seconds, savings.AHEAD: ahead}
