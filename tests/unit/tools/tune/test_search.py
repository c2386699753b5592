"""Which trials `tune` chooses, and what it concludes, given the times that they report."""

import random
from dataclasses import asdict, dataclass, field

import pytest

from rlpatch.config.engine import SETTINGS, Engine
from rlpatch.core.errors import RlpatchError
from rlpatch.tools.report.tuning import show_tuning
from rlpatch.tools.tune.search import Search
from rlpatch.tools.tune.trials import Trial

WELL_SET = {"gpu_memory_utilization": 0.8, "max_num_seqs": 512, "max_num_batched_tokens": 8192, "enforce_eager": False}
SAMPLES, TRIAL_S = 400, 600


@dataclass
class Timings:
    """Gives each trial a time from its settings: samples run in waves, as many as the limit and the cache allow."""

    settings: dict = field(default_factory=dict)
    noise: float = 0.01
    drafts: float = 1.3  # times as long
    dies: object = lambda _: False
    mismatch: object = lambda _: 0.004
    engine: dict = field(default_factory=dict)
    has_statistics: bool = True
    seed: int = 0
    now: float = 0.0

    def __post_init__(self):
        self.generator = random.Random(self.seed)

    def run(self, changes, timeout_s):
        assert timeout_s > 0
        self.now += TRIAL_S
        given = WELL_SET | self.settings
        values = given | changes
        engine = Engine("vllm", SETTINGS, {name: given[key] for name, key in SETTINGS.items()}, [], "own", "++", False)
        setup = {"engine": asdict(engine) | self.engine, "drafts": {"own.method": "ngram"}}
        if self.dies(values):
            return Trial(changes, TRIAL_S, (), setup, "it died with CUDA out of memory")
        cached, limit = values.get("own.blocks") or 600 * values["gpu_memory_utilization"], values["max_num_seqs"]
        waves = max(SAMPLES / min(cached, limit), 1)
        queue = {"cache_share": 0, "sample_limit_share": 0, "batched_tokens_share": 0, "samples_max": SAMPLES}
        queue["cache_share" if cached < limit else "sample_limit_share"] = 1 - 1 / waves
        seconds = 100 * waves * (2 if values["enforce_eager"] else 1) * (self.drafts if "own.method" in values else 1)

        def step():
            measured = seconds * self.generator.lognormvariate(0, self.noise)
            figures = queue | {"seconds": measured, "decode_steps": 1000 * waves} if self.has_statistics else {}
            times = {"step_s": measured + 100, "rollout_s": measured, "weight_sync_s": 0}
            return times | {"generation": figures, "mismatch": self.mismatch(values)}

        return Trial(changes, TRIAL_S, [step() for _ in range(3)], setup)

    def tune(self, trials=20):
        return Search(self.run, trials * TRIAL_S, lambda: self.now).result()


@pytest.mark.parametrize(
    ("settings", "best", "speedup"),
    [
        ({"gpu_memory_utilization": 0.2}, ["gpu_memory_utilization=0.85"], 400 / 120),
        ({"max_num_seqs": 32}, ["max_num_seqs=512"], 400 / 32),
        ({"enforce_eager": True}, ["enforce_eager=false"], 2),
        ({"max_num_seqs": 64, "max_num_batched_tokens": 256}, ["max_num_seqs=512", "max_num_batched_tokens=512"], 6.25),
        # Lifting the limit alone gains nothing, since the cache then binds.
        (
            {"max_num_seqs": 120, "gpu_memory_utilization": 0.2},
            ["max_num_seqs=512", "gpu_memory_utilization=0.85"],
            3.33,
        ),
        ({}, [], 1),
    ],
)
def test_it_finds_the_fault_and_changes_nothing_else(settings, best, speedup):
    result = Timings(settings).tune()
    assert (result["best"], result["speedup"]) == (best, pytest.approx(speedup, rel=0.03))
    assert 1 <= result["speedup_at_least"] <= result["speedup"] >= result["step_speedup"] >= 1


def test_drafts_win_only_where_they_are_timed_to_pay():
    assert Timings(drafts=0.7).tune()["best"] == ["++own.method=ngram"]
    assert Timings({"max_num_seqs": 32}, drafts=1.0).tune()["best"] == ["max_num_seqs=512"]


@pytest.mark.parametrize("noise", [0.03, 0.1, 0.3])
def test_noise_is_seldom_taken_for_a_gain(noise):
    claims = [Timings(noise=noise, drafts=1.0, seed=seed).tune()["best"] for seed in range(200)]
    assert sum(map(bool, claims)) <= 6


@pytest.mark.parametrize("late", [{1}, {0, 1, 2}])
@pytest.mark.parametrize("is_own_late", [True, False])
def test_the_trainers_clock_is_never_compared_with_the_engines(late, is_own_late):
    timings = Timings(drafts=1.0 if is_own_late else 0.5)

    def run(changes, timeout_s):
        trial = timings.run(changes, timeout_s)
        for index, step in enumerate(trial.steps):
            step["rollout_s"] *= 3
            if index in late and is_own_late != bool(changes):
                step["generation"] = {}
        return trial

    result = Search(run, 20 * TRIAL_S, lambda: timings.now).result()
    is_a_proven_gain = not is_own_late and len(late) == 1
    assert result["speedup"] == pytest.approx(2 if is_a_proven_gain else 1, rel=0.03)


def test_a_trial_that_dies_costs_only_that_trial_and_a_smaller_step_is_tried():
    result = Timings(
        {"gpu_memory_utilization": 0.25}, dies=lambda values: values["gpu_memory_utilization"] > 0.7
    ).tune()
    assert result["best"] == ["gpu_memory_utilization=0.55"]
    assert (result["trials"][1]["seconds"], result["trials"][1]["rejected"]) == (
        None,
        "it died with CUDA out of memory",
    )


def test_a_winner_that_dies_when_it_runs_again_does_not_win():
    starts = []
    timings = Timings({"enforce_eager": True}, dies=lambda values: starts.append(values) or len(starts) == 4)
    assert timings.tune()["best"] == []
    assert not starts[3]["enforce_eager"]


@pytest.mark.parametrize("raised", [0.006, float("nan"), None])
def test_a_setting_that_raises_the_mismatch_is_rejected_however_fast(raised):
    result = Timings(
        {"enforce_eager": True}, mismatch=lambda values: 0.004 if values["enforce_eager"] else raised
    ).tune()
    assert result["best"] == []
    assert result["trials"][1]["seconds"] < 0.6 * result["trials"][0]["seconds"]
    assert "mismatch" in result["trials"][1]["rejected"]


def test_without_a_logged_mismatch_no_other_kernels_are_tried():
    result = Timings({"enforce_eager": True, "max_num_seqs": 32}, drafts=0.5, mismatch=lambda _: None).tune()
    assert (result["best"], list(result["not_tried"])) == (["max_num_seqs=512"], ["CUDA graphs", "drafts"])


def test_a_set_cache_size_is_removed_and_an_engine_that_never_sleeps_gets_no_more_memory():
    sized = Timings({"own.blocks": 50}, engine={"cache_size_keys": ["own.blocks"]})
    assert sized.tune()["best"] == ["++own.blocks=null"]
    awake = Timings({"gpu_memory_utilization": 0.2}, engine={"holds_memory_in_training": True})
    assert not any("memory" in override for trial in awake.tune()["trials"] for override in trial["overrides"])


def test_without_the_engines_statistics_every_lever_is_tried():
    assert "max_num_seqs=1024" in Timings({"max_num_seqs": 32}, has_statistics=False).tune()["best"]


@pytest.mark.parametrize("trials", [1, 2, 4, 5])
def test_the_budget_is_kept_and_confirming_comes_before_searching(trials):
    timings = Timings({"enforce_eager": True, "max_num_seqs": 32}, noise=0.002)
    result = timings.tune(trials)
    assert timings.now <= trials * TRIAL_S
    assert "the time budget ran out" in result["not_tried"].values()
    assert bool(result["best"]) == (trials > 1)


def test_a_job_that_fails_as_it_is_gives_its_error():
    with pytest.raises(RlpatchError, match=r"own settings.*out of memory"):
        Timings(dies=lambda _: True).tune()


def test_the_answer_and_the_overrides_come_first(capsys):
    show_tuning(Timings({"max_num_seqs": 200}, noise=0).tune())
    answer, advice, *rest = capsys.readouterr().out.splitlines()
    assert answer.startswith("Generation is 2.00 times as fast")
    assert "makes a step about 1.50 times as fast" in answer
    assert advice == "Add to the trainer's arguments: max_num_seqs=512"
    assert "engine's limit" in "".join(rest)
