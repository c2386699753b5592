import numpy as np
import pytest

from tests.unit.tools.diagnose.simulated import GIB, Simulated, megatron_log, record, verl_log, wander


def log(change=None, without=(), **options):
    """`change(step, row)` edits a row. The step's time follows its timers."""
    rows = list(Simulated(**options).metrics())
    for step, row in enumerate(rows, 1):
        before = sum(value for name, value in row.items() if name.startswith("timing_s/"))
        if change:
            change(step, row)
        row["timing_s/step"] += sum(value for name, value in row.items() if name.startswith("timing_s/")) - before
        row["perf/throughput"] = row["perf/total_num_tokens"] / row["timing_s/step"] / 8
    return verl_log({name: value for name, value in row.items() if name not in without} for row in rows)


def times(timer, factor):
    def change(step, row):
        if f"timing_s/{timer}" in row:
            row[f"timing_s/{timer}"] *= factor(step)

    return change


def only(result, kind, fault=True):
    assert [(finding["kind"], finding["fault"]) for finding in result["findings"]] == [(kind, fault)]
    assert result["findings"][0]["fix"]
    return result["findings"][0]


def test_validation_checkpoints_and_warm_up_are_no_fault(diagnosed):
    result = diagnosed(log())
    assert (result["verdict"], result["findings"], result["gpus"]) == ("healthy", [], 8)


def test_a_creep_is_found_behind_falling_tokens_and_priced(diagnosed):
    result = diagnosed(log(creep=0.1, lengths=0.85, noise=0.005))
    creep = only(result, "creep")
    assert (creep["phase"], creep["likely"], creep["evidence"]["growth"]) == (
        "update_actor",
        True,
        pytest.approx(0.1, 0.15),
    )
    assert "The forward pass is flat" in creep["message"]
    assert "Likely cause: autograd hooks" in creep["message"]
    assert "autograd_leak" in creep["fix"]
    lost = result["run_s"] - diagnosed(log(lengths=0.85, noise=0.005))["run_s"]
    assert creep["cost"] == pytest.approx(
        {"seconds": lost, "share": lost / result["run_s"], "gpu_hours": lost / 450}, 0.15
    )


@pytest.mark.parametrize(("growth", "faults"), [(0.1, ["creep"]), (0.0, [])])
def test_tokens_that_rise_in_step_with_age_leave_the_forward_pass_as_the_yardstick(diagnosed, growth, faults):
    random = np.random.default_rng(0)
    rows = (
        {
            "timing_s/update_actor": 90 * size * (1 + growth * (size - 1)) * random.normal(1, 0.02),
            "timing_s/old_log_prob": 20 * size * random.normal(1, 0.02),
            "perf/total_num_tokens": 1e6 * size,
        }
        for size in np.linspace(1, 2, 100)
    )
    assert [finding["kind"] for finding in diagnosed(verl_log(rows))["findings"] if finding["fault"]] == faults


def test_a_forward_pass_that_creeps_too_clears_the_leak(diagnosed):
    creep = only(diagnosed(log(times("old_log_prob", lambda step: 1 + step / 500), creep=0.2)), "creep")
    assert "The forward pass creeps too" in creep["message"]
    assert "cause" not in creep


@pytest.mark.parametrize(("growth", "verdict"), [(1.0, "faults"), (0.0, "healthy")])
def test_backward_is_judged_against_forward_on_a_machine_whose_speed_wanders(diagnosed, growth, verdict):
    machine = np.exp(wander(np.random.default_rng(1), 41, 0.4, 0.8) - np.linspace(0, 0.7, 41))
    backward = 2 * machine * np.linspace(1, 1 + growth, 41)
    timers = "time (ms) | forward-compute: {:.2f} | backward-compute: {:.2f}\n".format
    result = diagnosed(
        megatron_log((machine + backward)[1:], after=lambda n: timers(1e3 * machine[n], 1e3 * backward[n]))
    )
    assert result["verdict"] == verdict
    assert [finding["evidence"]["growth"] for finding in result["findings"] if finding["fault"]] == pytest.approx(
        [1.0] * int(growth), 0.1
    )


def test_phases_that_wander_upwards_together_cannot_be_judged(diagnosed):
    machine = np.exp(np.resize([0.25, -0.25, -0.1, 0.1, 0.0], 25) + np.linspace(0, 0.6, 25))
    timers = "time (ms) | forward-compute: {0:.2f} | backward-compute: {0:.2f}\n".format
    result = diagnosed(megatron_log(2 * machine, after=lambda number: timers(1e3 * machine[number - 1])))
    assert (result["verdict"], result["findings"]) == ("cannot_tell", [])


@pytest.mark.parametrize(("growth", "fault"), [(0.15, False), (0.6, True)])
def test_a_rollout_may_drift_a_little(diagnosed, growth, fault):
    creep = only(diagnosed(log(times("gen", lambda step: 1 + growth * step / 100), noise=0.005)), "creep", fault)
    assert creep["phase"] == "gen"


def test_a_jump_is_not_called_a_creep(diagnosed):
    slowdown = only(diagnosed(log(times("update_actor", lambda step: 1 + 0.3 * (step >= 58)))), "slowdown")
    assert (slowdown["phase"], slowdown["at"]) == ("update_actor", [58])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"steps": 8}, "needs 15 timed steps"),
        ({"noise": 0.2, "steps": 30}, "does not rule out"),
        ({"without": ("response_length/mean", "perf/total_num_tokens"), "lengths": 2}, "no token counts"),
    ],
)
def test_too_little_data_is_never_healthy(diagnosed, options, reason):
    result = diagnosed(log(**options))
    assert result["verdict"] == "cannot_tell"
    assert reason in result["cannot_tell"][0]["reason"]


def test_longer_responses_explain_slower_steps(diagnosed):
    result = diagnosed(log(lengths=2.5))
    evidence = only(result, "length_growth", fault=False)["evidence"]
    assert (result["verdict"], evidence["last"] / evidence["first"]) == ("healthy", pytest.approx(2.25, 0.1))


def test_responses_that_collapse(diagnosed):
    def collapse(step, row):
        if step > 70:
            row["response_length/mean"] = 3.0

    assert only(diagnosed(log(collapse)), "length_collapse")["evidence"]["step"] == pytest.approx(71, abs=2)


@pytest.mark.parametrize(("period", "steps"), [(2, 40), (7, 60), (100, 520)])
def test_a_stall_has_its_period(diagnosed, period, steps):
    stall = only(diagnosed(log(period=period, steps=steps, stall=0.3, pauses=period > 2)), "periodic_stall")
    assert (stall["period"], stall["phase"], stall["likely"]) == (period, "update_actor", True)
    assert stall["evidence"]["extra_s"] == pytest.approx(0.3 * 175, 0.2)
    assert "`gc`" in stall["fix"]


def test_a_beat_that_slips_is_still_a_stall(diagnosed):
    stalls = np.cumsum([20, 19, 21, 20, 22, 19, 20, 21])
    result = diagnosed(log(times("update_actor", lambda step: 1 + (step in stalls) / 2), steps=170, pauses=False))
    assert only(result, "periodic_stall")["message"].startswith("About every 20 steps")


def test_a_slow_step_after_each_checkpoint_is_put_down_to_it(diagnosed):
    result = diagnosed(log(times("gen", lambda step: 1 + (step % 20 == 1)), steps=130))
    assert "with each checkpoint" in only(result, "periodic_stall", fault=False)["message"]


def test_one_slow_step_or_checkpoint_is_an_outlier(diagnosed):
    step = only(diagnosed(log(times("gen", lambda step: 9 if step == 33 else 1))), "outlier", fault=False)
    assert (step["phase"], step["at"]) == ("gen", [33])
    saved = only(diagnosed(log(times("save_checkpoint", lambda step: 11 if step == 60 else 1))), "outlier", False)
    assert (saved["phase"], saved["at"], saved["cost"]["seconds"]) == ("checkpoint", [60], 1500)


def test_time_outside_the_timers(diagnosed):
    slowed = verl_log(row | {"timing_s/step": row["timing_s/step"] + 80} for row in Simulated().metrics())
    assert only(diagnosed(slowed), "untimed")["evidence"]["untimed_s"] == pytest.approx(80.3)


def test_timers_that_were_filtered_out_of_a_log_are_not_missed(diagnosed):
    assert diagnosed(log(without=["timing_s/gen"]))["verdict"] == "healthy"


def test_even_ranks_are_healthy(diagnosed):
    result = diagnosed(record(ranks=16, stages=2))
    assert (result["verdict"], result["findings"], result["gpus"]) == ("healthy", [], 16)


@pytest.mark.parametrize(
    ("slow", "stages", "cause", "likely", "fix"),
    [
        ({"tokens": 6000}, 1, "more tokens", False, "`balance`"),
        ({"gc": 3.0}, 1, "garbage collections (gc)", False, "`gc`"),
        ({"slower": 1.3}, 1, "a slow device", True, "nvidia-smi"),
        ({"slower": 1.3}, 2, "a slow device", True, "nvidia-smi"),
        ({"slower": 1.4}, 4, "the last pipeline stage", True, "num_layers_in_last_pipeline_stage"),
    ],
)
def test_a_straggler_has_a_rank_and_a_cause(diagnosed, slow, stages, cause, likely, fix):
    straggler = only(diagnosed(record(stages=stages, change=lambda _, rank: rank == 3 and slow)), "straggler")
    assert (straggler["rank"], straggler["cause"], straggler["likely"]) == (3, cause, likely)
    assert fix in straggler["fix"]


def test_a_device_that_turns_slow_late_in_the_run(diagnosed):
    result = diagnosed(record(90, change=lambda step, rank: rank == 0 and step > 60 and {"slower": 1.5}))
    (straggler,) = (finding for finding in result["findings"] if finding["kind"] == "straggler")
    assert (straggler["rank"], straggler["cause"]) == (0, "a slow device")


@pytest.mark.parametrize(
    ("patches", "fix"),
    [
        ({"state": "disabled"}, "RLPATCH_BALANCE=1"),
        ({"state": "applied", "calls": 3}, "already on"),
        ({"state": "unsupported", "reason": "a fork"}, "unsupported: a fork"),
    ],
)
def test_the_fix_follows_the_state_of_the_patch(diagnosed, patches, fix):
    skewed = record(change=lambda step, rank: rank == step % 4 and {"tokens": 6000}, patches={"balance": patches})
    assert fix in only(diagnosed(skewed), "straggler")["fix"]


def test_a_stall_is_matched_with_collections(diagnosed):
    def stall(slow):
        return only(
            diagnosed(record(60, change=lambda step, rank: rank == 2 and step % 7 == 3 and slow)), "periodic_stall"
        )

    collecting, other = stall({"gc": 4.0}), stall({"slower": 1.5})
    assert (collecting["period"], collecting["rank"], collecting["likely"]) == (7, 2, False)
    assert "matches garbage collections" in collecting["message"]
    assert (other["period"], other["rank"], "cause" in other) == (7, 2, False)
    assert "does not match collections" in other["message"]


def test_rlpatchs_own_collections_are_no_fault(diagnosed):
    planned = {"gc": 4.0, "events": [{"name": "gc", "label": "scheduled"}]}
    result = diagnosed(record(60, change=lambda step, _: step % 10 == 0 and planned))
    assert "`gc.every`" in only(result, "periodic_stall", fault=False)["fix"]


def test_growing_device_memory_has_its_steps_left(diagnosed):
    def change(step, rank):
        return {"memory": {"device_allocated": (20 + step / 4 * (rank == 1)) * GIB, "device_total": 80 * GIB}}

    growth = only(diagnosed(record(change=change)), "memory_growth")
    assert (growth["rank"], growth["phase"], growth["steps_left"]) == (1, "device", pytest.approx(200, abs=2))


def test_the_ranks_of_a_node_use_up_its_memory_together(diagnosed):
    def change(step, _):
        return {"memory": {"host": (8 + step / 4) * GIB, "host_available": (140 - step) * GIB}}

    assert only(diagnosed(record(change=change)), "memory_growth")["steps_left"] == pytest.approx(100, abs=1)


def test_a_log_needs_the_size_of_the_node_for_the_steps_left(diagnosed):
    growing = log(lambda step, row: row.update({"perf/cpu_memory_used_gb": 100 + 2 * step}))
    assert "--host-gib" in only(diagnosed(growing), "memory_growth")["message"]
    assert only(diagnosed(growing, "--host-gib", "500"), "memory_growth")["steps_left"] == pytest.approx(100, abs=1)


def test_a_cache_that_levels_off_is_no_growth(diagnosed):
    levelling = log(lambda step, row: row.update({"perf/cpu_memory_used_gb": 100 + 4 * min(step, 40)}))
    assert diagnosed(levelling)["findings"] == []


def test_a_memory_spike_is_tied_to_its_micro_batch(diagnosed):
    def change(step, rank):
        peak, tokens = (76, 16_000) if (step, rank) == (23, 2) else (40, 4000)
        event = {"name": "pass", "label": "train", "figures": {"peak": peak * GIB, "largest": 5, "tokens": tokens}}
        return {"events": [event], "memory": {"device_total": 80 * GIB}}

    spike = only(diagnosed(record(change=change)), "memory_spike")
    assert (spike["rank"], spike["phase"], spike["at"]) == (2, "train", [23])
    assert spike["evidence"] == pytest.approx({"peak": 76 * GIB, "usual": 40 * GIB, "micro_batch": 5, "tokens": 16_000})


@pytest.mark.parametrize("is_spent", [False, True])
def test_memory_that_the_patches_spend_is_neither_a_spike_nor_growth(diagnosed, is_spent):
    def change(step, rank):
        extra = (32 if step == 23 else step / 2) * GIB
        figures = {"peak": 40 * GIB + extra, "largest": 5, "tokens": 4000} | ({"spent": extra} if is_spent else {})
        memory = {"device_total": 80 * GIB, "device_peak": (40 + step / 2) * GIB}
        return {"events": [{"name": "pass", "label": "train", "figures": figures}], "memory": memory}

    kinds = {finding["kind"] for finding in diagnosed(record(change=change))["findings"]}
    assert kinds == (set() if is_spent else {"memory_spike", "memory_growth"})


def test_a_spike_is_a_stair_in_a_logs_lifetime_peak(diagnosed):
    stair = log(lambda step, row: row.update({"perf/max_memory_allocated_gb": 40 if step < 37 else 75}))
    assert only(diagnosed(stair), "memory_spike")["at"] == [37]


def test_seeded_runs_are_told_apart(diagnosed):
    """A small sample of benchmarks/detection.py."""

    def faults(**options):
        results = (diagnosed(log(seed=seed, lengths=1 + seed / 20, **options)) for seed in range(20))
        return [[finding["kind"] for finding in result["findings"] if finding["fault"]] for result in results]

    assert faults() == [[]] * 20
    assert faults(creep=0.1).count(["creep"]) >= 19
    assert faults(period=19).count(["periodic_stall"]) >= 19
