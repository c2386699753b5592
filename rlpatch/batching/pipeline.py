"""The pipeline that every pass on Megatron goes through, once the trainer has made its micro-batches.

1. Agree: the ranks vote on what the model and the loss allow, and on how large a micro-batch may be.
2. Gather: the DP ranks tell one another their samples' lengths and prefixes, and which have no advantage.
3. Plan: each makes the same plan. `_without_gradient` says which samples may lose their backward pass.
4. Exchange: samples go to the ranks that will run them, and a vote confirms that every rank is ready. It also
   settles how many layers each micro-batch keeps, where stock would recompute them.
5. Run: Megatron's own schedule runs the new micro-batches.
6. Restore: results go back to their own ranks. After repacking, the loss is replayed on stock's micro-batches, and
   a last vote confirms that the gradients were stock's. If not, the pass is taken back and run as stock would.

An error on any rank before the second vote makes every rank run stock's micro-batches.
"""

import itertools
import random
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from rlpatch.batching import state
from rlpatch.batching.accounting import History, PassReport
from rlpatch.batching.budget.budget_kinds import TunedBudget
from rlpatch.batching.budget.spending import Spending, account_of
from rlpatch.batching.budget.tuning import NO_LIMITS
from rlpatch.batching.examination import REPACKING, Examination, Examiner, key_of, logits_ops
from rlpatch.batching.exchange import Exchange, unpack
from rlpatch.batching.execution import Execution, Runner
from rlpatch.batching.interfaces import LossResult, Model, PassContext, SampleInfo, Schedule
from rlpatch.batching.objections import Objections, unknown_code
from rlpatch.batching.planner import PlanOptions, plan_pass
from rlpatch.batching.samples import GlobalBatch, RankReport
from rlpatch.batching.state import Batching
from rlpatch.core import Call, Incompatible
from rlpatch.core.errors import is_out_of_memory
from rlpatch.core.messages import warn_once, warn_once_for_job
from rlpatch.core.votes import AnyRank, Max, Min, RefusedError
from rlpatch.planning import cost, sampling
from rlpatch.planning.budget import MARGIN, UNLIMITED
from rlpatch.planning.padding import PaddedRows
from rlpatch.telemetry import device


def forward_backward(call: Call[Schedule, Batching]) -> object:
    """Run one pass in place of Megatron's schedule, and return what that would have returned."""
    batching, context = call.state, call.state.context
    if context is None or context.adapter is None or context.model is None:
        return call.proceed()
    schedule, adapter, model, old_log_probs = call.facts, context.adapter, context.model, batching.old_log_probs
    if context.kind == "train":
        batching.last_training = context
    if context.training:
        old_log_probs.begin_pass(adapter, schedule.micro_batches)

    examiner, tuned = Examiner(context, adapter, model, schedule), tuned_budget(context)
    longest = max(info.length for info in itertools.chain(*examiner.infos))
    ballot = state.running_tuner().ballot(tuned, longest) if tuned else NO_LIMITS
    account = account_of(context, call.live.folder, schedule.pipeline, schedule.stage)
    spending = Spending(context, model, schedule.pipeline, schedule.stage, account)
    agreed = examiner.agree(call, ballot | spending.capacity_ballot(longest, is_tuned=bool(tuned)))
    began, objections = time.perf_counter(), agreed.objections
    history = History() if batching.is_trial else batching.histories.setdefault(context.kind, History())
    history.objections, history.dp_size, history.may_be_packed = objections, schedule.dp_size, context.may_be_packed
    history.recomputes_layers = model.recomputes_layers

    if "pack" in agreed.flags and context.token_budget:
        warn_if_oversize(longest, context.token_budget)

    exchange = Exchange(schedule.dp_group)
    checksums = old_log_probs.computed_here if context.training and not objections.equate_log_probs else set()
    report = RankReport([list(map(tuple, infos)) for infos in examiner.infos], context.padding.least_width, checksums)
    with call.collective():
        reports = exchange.gather(report)

    def plan() -> tuple[Execution, PlanOptions]:
        old_log_probs.computed_anywhere = set().union(*(report.log_prob_checksums for report in reports))
        batch = GlobalBatch.of(reports)
        options = _options(context, schedule, agreed, tuned, max(report.least_width for report in reports))
        chosen = plan_pass(batch.samples, batch.stock, options, *_without_gradient(batch.samples, context, agreed))
        shares = "prefix" in agreed.flags and not objections.share_prefixes
        sharer = model.sharer(context.padding, logits_ops(), agreed.token_memory) if shares else None
        runner = Runner(adapter, schedule, old_log_probs, model.tolerance, context.training)
        trims_head = shares and not objections.trim_head
        return Execution(runner, chosen, batch.samples, exchange.rank, sharer, trims_head), options

    execution, options = _plan_and_exchange(call, exchange, plan)
    restore_state = model.save_state(only_buffers=True) if execution.is_replayed else None
    may_keep = (
        context.training and "recompute" in agreed.flags and model.recomputes_layers and not objections.keep_layers
    )
    digest = zlib.crc32(repr([layout.ranks for layout in execution.plan.layouts]).encode())
    layers = spending.layers_ballot(execution, may_keep and not agreed.tally["is_frozen"])
    spending.begin_measuring(execution, tuned, options.budget)
    ready = call.agree(layers, lowest=Min(digest), highest=Max(digest))
    if ready["lowest"] != ready["highest"]:
        raise ValueError("ranks that hold the same samples made different plans")

    planned = time.perf_counter()
    with call.no_fallback():
        execution.keeper = spending.keeper_by(ready)
        results, faults = _restore(execution, exchange, execution.run())
        if restore_state:
            results = _confirm(call, context, model, execution, results, faults, restore_state)
        call.answer(results)
    batching.memory.finish(is_trial=batching.is_trial)
    batching.last_plan = execution.plan
    if execution.is_changed:
        model.clear_caches()
    if context.training:
        batching.with_gradients.add(model.key)
    elif context.kind == "log_prob" and not batching.is_trial:
        old_log_probs.remember(adapter, results, schedule.micro_batches)
    if not batching.is_trial:
        shared = _count_shared(execution, model, history)
        seconds = time.perf_counter() - planned, planned - began
        PassReport(
            execution.plan,
            options,
            execution.infos,
            exchange.rank,
            context.token_budget,
            shared,
            execution.keeper,
            *seconds,
        ).add_to(history)
        history.bytes_sent += exchange.bytes_sent
    return results


def run_as_stock(call: Call[Schedule, Batching]) -> object:
    """Run stock's micro-batches after the pipeline has failed, and still replace any placeholders in them.

    The driver may have sent those before it could learn of the failure.
    """
    old_log_probs, context = call.state.old_log_probs, call.state.last_training
    if not (
        old_log_probs.may_get_placeholders and context and context.adapter and context.model and call.facts.training
    ):
        return call.proceed()
    old_log_probs.begin_pass(context.adapter, call.facts.micro_batches)
    runner = Runner(context.adapter, call.facts, old_log_probs, context.model.tolerance, training=True)
    return runner.run_whole(call.facts.micro_batches)


def tuned_budget(context: PassContext) -> TunedBudget | None:
    """Return what `autotune` knows of this kind of pass, if it acts on it."""
    if not (state.active("autotune") and context.budget_setting and context.may_be_packed and device.allocator()):
        return None
    return state.running_tuner().kind_of(context.budget_setting, context.token_budget or UNLIMITED)


def repack_blocker(objections: Objections, flag: str, is_forced: bool) -> Incompatible | None:
    """Return why this flag may not repack. Its `force` option accepts other loss weights, but nothing else."""
    beyond_force = objections.rebalance or objections.replay_loss
    if is_forced or beyond_force:
        return beyond_force
    return objections.repack and objections.repack.overridden_by(f"{flag}.force")


def warn_if_oversize(longest: int, budget: int) -> None:
    """Say once that a sample is longer than the token budget."""
    if longest > budget:
        text = f"a sequence of {longest} tokens exceeds the budget of {budget}, and gets a micro-batch of its own"
        warn_once("pack oversize", text)


def _is_forced(flag: str) -> bool:
    return bool((live := state.active(flag)) and live.options.get("force"))


def _options(
    context: PassContext, schedule: Schedule, agreed: Examination, tuned: TunedBudget | None, least_width: int
) -> PlanOptions:
    """Return what the planner may do in this pass: the flags that are on, as far as the objections allow them."""
    assert context.model
    objections, configured = agreed.objections, context.token_budget or UNLIMITED
    may_repack = {
        flag for flag in agreed.flags & {*REPACKING} if not repack_blocker(objections, flag, _is_forced(flag))
    }
    packs = "pack" in may_repack and context.may_be_packed
    budget, proven, is_tuned = configured if packs else UNLIMITED, 0, False
    if tuned and "autotune" in agreed.flags:
        blocker = repack_blocker(objections, "autotune", _is_forced("autotune"))
        tokens = state.running_tuner().settle(tuned, agreed.tally, blocker)
        proven = 0 if blocker else agreed.tally["proven"]
        if is_tuned := tokens != configured or proven > 0:
            budget = max(tokens, proven)
        elif not (packs or tuned.hands_off) and agreed.tally["measured"] < UNLIMITED:
            budget, is_tuned = int(MARGIN * agreed.tally["measured"]), True  # padding takes stock past its own budget
    shares = "prefix" in may_repack and not objections.share_prefixes
    balance, config = state.running_patch("balance"), context.hf_config or {}
    # Under CP a rank may hold no copy of a shared token, and with logits for every token those fill the memory.
    sharing_saves_memory = shares and not objections.trim_head and context.model.context_ranks == 1
    by_tokens = balance and balance.options["cost"] == "tokens"
    return PlanOptions(
        replace(PaddedRows((), **asdict(context.padding)), least_width=least_width),
        schedule.pipeline,
        context.training,
        rebalance="balance" in agreed.flags and not objections.rebalance and schedule.dp_size > 1,
        repack=bool(may_repack),
        minimize_count=packs or is_tuned,
        share_prefixes=shares,
        may_add_fillers=context.training and not objections.drop_masked,
        token_memory=agreed.token_memory if sharing_saves_memory else None,
        budget=budget,
        configured_budget=configured,
        proven_capacity=proven,
        kept_shares=tuple(agreed.tally["kept_shares"] or ()) if "recompute" in agreed.flags else (),
        shares_attention=agreed.tally["shares_attention"],
        crossover=UNLIMITED if by_tokens else cost.crossover_of(config) or cost.USUAL_CROSSOVER,
        image_patch_cost=cost.patch_cost_of(config),
    )


def _without_gradient(
    samples: Sequence[SampleInfo], context: PassContext, agreed: Examination
) -> tuple[set[int], set[int]]:
    """Return the samples whose backward pass may be dropped, and those of them that need no forward pass either.

    A sample whose advantages are all zero, or whose loss mask is empty, adds nothing to the policy gradient. It still
    counts in the loss's denominator, which the trainer has already computed. Other terms, such as a KL loss, do give it
    a gradient: the objections then rule this out. The second set is empty unless `skip.sample` is below 1.
    """
    skip, objections = state.running_patch("skip"), agreed.objections
    is_on = skip and "skip" in agreed.flags and skip.options["rows"]
    if not (skip and is_on) or context.kind != "train" or objections.drop_masked:
        return set(), set()
    dropped = [
        number
        for number, sample in enumerate(samples)
        if not sample.is_filler
        and (sample.is_masked or (sample.is_zero_advantage and not objections.drop_zero_advantage))
    ]
    rng = random.Random(sum(dropped))  # the same on every rank
    kept = sampling.sample([samples[number].length for number in dropped], float(skip.options["sample"]), rng)
    return set(dropped), set(dropped) - {dropped[index] for index in kept}


def _plan_and_exchange(
    call: Call[Schedule, Batching], exchange: Exchange, plan: Callable[[], tuple[Execution, PlanOptions]]
) -> tuple[Execution, PlanOptions]:
    """Make the plan, send each sample to the rank that will run it, and build this rank's micro-batches.

    Every rank comes to the exchange, even one that could not plan, so that none waits there for another.
    """
    try:
        execution, options = plan()
        buffers = exchange.pack(execution.local_samples, execution.destinations)
    except Exception:
        with call.collective():
            exchange.swap(None)
        raise
    with call.collective():
        received = exchange.swap(buffers)
    if received is None:
        call.agree()  # the rank that failed refuses this, and says why
    execution.collate(unpack(received or []))
    return execution, options


def _restore(
    execution: Execution, exchange: Exchange, computed: dict[int, Any] | None
) -> tuple[list[LossResult], Objections]:
    """Return the results of stock's micro-batches, and the shortcuts that turned out to change the gradient."""
    if computed is None:
        return [], Objections()
    if execution.moves_samples:
        computed |= unpack(exchange.swap(exchange.pack(computed, execution.plan.stock.rank_of)) or [])
    if not execution.is_replayed:
        return execution.restore(computed), Objections()
    try:
        return execution.replay(computed)
    except Exception as error:  # if it is the loss's own, it comes again when the pass is run as stock
        if is_out_of_memory(error):
            raise
        reason = f"the loss could not be replayed ({type(error).__name__}: {error})"
        return [], Objections(replay_loss=unknown_code(reason))


def _confirm(
    call: Call[Schedule, Batching],
    context: PassContext,
    model: Model,
    execution: Execution,
    results: list[LossResult],
    faults: Objections,
    restore_state: Callable[[], None],
) -> list[LossResult]:
    """Keep the results if every rank's gradients were stock's. Otherwise run the pass again, and remember why."""
    measured = call.state.measured[key_of(context)]
    if any(map(_is_forced, REPACKING)):
        faults = replace(faults, repack=None)
    try:
        tally = call.agree(faults.as_ballot(), patient=True, has_begun_to_reduce=AnyRank(model.has_begun_to_reduce))
    except RefusedError as error:
        tally = dict.fromkeys(faults.as_ballot()) | {"has_begun_to_reduce": model.has_begun_to_reduce}
        faults = Objections(replay_loss=unknown_code(str(error)))
    else:
        faults = Objections.from_tally(tally)
    if faults == Objections():
        return results
    call.state.measured[key_of(context)] = replace(measured, objections=measured.objections | faults)
    reason = next(filter(None, vars(faults).values())).reason
    warn_once_for_job(f"taken back {reason}", f"a pass was run again on the trainer's own micro-batches: {reason}")
    model.discard_gradients(finish_reduction=tally["has_begun_to_reduce"])
    restore_state()
    return execution.runner.run_whole(execution.stock)


def _count_shared(execution: Execution, model: Model, history: History) -> int:
    """Add the sharer's counts to the history, and return the tokens that this rank did not compute again."""
    if (sharer := execution.sharer) is None:
        return 0
    history.tokens, history.computed = history.tokens + sharer.tokens, history.computed + sharer.computed
    return (sharer.tokens - sharer.computed) // execution.runner.schedule.pipeline.chunks * model.context_ranks
