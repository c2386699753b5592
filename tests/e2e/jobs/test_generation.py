"""`drafts` and `rlpatch tune` with real vLLM. Whether `tune` wins by the clock is for `benchmarks/tuning.py`."""

import importlib.util
import json
import sys

import pytest

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch.engine import METRICS
from tests.e2e.jobs import matrix
from tests.harness import forked_job
from tests.support import TRAINER

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="it needs an environment with +vllm")
MOST_CHI_SQUARE = 115  # with 63 degrees of freedom, chance passes this once in 14,000 runs
COLD = f"{'actor_rollout_ref.rollout' if TRAINER == 'verl' else 'generator.sampling_params'}.temperature=0.1"


@pytest.fixture(scope="module")
def command_for(tmp_path_factory):
    with forked_job.commands(TRAINER, tmp_path_factory.mktemp("jobs")) as command_for:
        yield command_for


@pytest.mark.parametrize("way", [pytest.param("stock", marks=pytest.mark.slow), "drafts"])
def test_the_samples_have_the_models_distribution_and_would_not_if_wrong_drafts_were_accepted(shell, way):
    output = shell.run(sys.executable, "-m", "tests.e2e.jobs.drafted_samples", shell.folder / "model", way).stdout
    results = json.loads(output.splitlines()[-1])
    result = results[way]
    assert result["chi_square"] < MOST_CHI_SQUARE
    assert result["log_prob_gap"] < 1e-5
    if way == "drafts":
        assert 200 < result["accepted"] < result["drafted"] / 2
        assert results["every draft accepted"]["chi_square"] > 10 * MOST_CHI_SQUARE
    print(results)


def test_a_job_with_drafts_gets_the_policys_log_probs_and_its_record_counts_them(shell, command_for, tmp_path_factory):
    command = command_for([*matrix.with_engine("max_num_seqs=4"), COLD], steps=2)  # a cold model repeats itself
    shell.rlpatch("run", "--set", "drafts=1", "--disable", "verify", "--", *command, timeout=600)

    status = json.loads(shell.rlpatch("status", "--json").stdout)
    generation, bounds = status["generation"]["per_step"], status["generation"]["bounds"]
    assert status["patches"]["drafts"]["state"] == "applied"
    assert 0 < generation["accepted"] < generation["drafted"]
    assert (generation["running_max"], generation["sample_limit"], bounds[0]["cause"]) == (4, 4, "sample_limit")
    (file,) = forked_job.journals_of(command)
    gaps = [
        entry["values"][name] for entry in journal.read(file, "metrics") for name in entry["values"].keys() & METRICS
    ]
    assert len(gaps) == 2
    assert max(gaps) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["gpu_memory_utilization=0.03", "max_num_seqs=2"])
def test_tune_tries_the_setting_that_binds_and_that_halves_the_decode_steps(shell, command_for, fault):
    done = shell.rlpatch("tune", "--json", "--steps=2", "--", *command_for(matrix.with_engine(fault)), timeout=1800)
    own, tried, *_ = json.loads(done.stdout)["trials"]
    assert [override.partition("=")[0].rpartition(".")[2] for override in tried["overrides"]] == [
        fault.partition("=")[0]
    ]
    assert tried["decode_steps"] <= own["decode_steps"] / 2
    assert max(own["mismatch"], tried["mismatch"]) < 1e-5


DIES_WITH_MORE_SAMPLES = """
    from rlpatch.core.imports import after_import
    from tests.harness import instruments

    def limit(worker):
        start = worker.Worker.init_device

        def init_device(self):
            if self.scheduler_config.max_num_seqs > 8:
                raise RuntimeError("CUDA out of memory")
            start(self)

        worker.Worker.init_device = init_device

    instruments.install()
    after_import("rlpatch.tools.rehearsal.engines.vllm_worker", limit)
"""


@pytest.mark.slow
@pytest.mark.skipif(TRAINER != "verl", reason="the launch is in verl's words")
def test_tune_leaves_a_real_scripts_files_alone_and_outlives_a_trial_that_dies(shell):
    earlier = [shell.write(name, '{"step": 7}\n') for name in ("logs/run.jsonl", "validation/0.jsonl")]
    shell.write("site/sitecustomize.py", DIES_WITH_MORE_SAMPLES)
    settings = ["logger=[console,file,tensorboard]", "project_name=logs", "experiment_name=run", "save_freq=1"]
    settings += ["test_freq=1", f"validation_data_dir={shell.folder}/validation"]
    engine = ["name=vllm", "dtype=float32", "max_num_seqs=2", "max_model_len=128"]
    engine += ["checkpoint_engine.update_weights_bucket_megabytes=16"]
    overrides = [*matrix.under("++trainer", *settings), *matrix.under("++actor_rollout_ref.rollout", *engine)]
    request = json.dumps({"folder": str(shell.folder), "layout": {"overrides": overrides}, "steps": 100})
    shell.write("train.sh", f"{sys.executable} -m tests.harness verl '{request}'\ntouch went-on\n")
    variables = {"HARNESS_ENGINE": "vllm", "VERL_FILE_LOGGER_ROOT": str(shell.folder)}
    variables["PYTHONPATH"] = f"{shell.folder}/site:{shell.environment['PYTHONPATH']}"

    done = shell.rlpatch("tune", "--json", "--steps=2", "--", "bash", "train.sh", timeout=3000, **variables)

    own, died, smaller, *_ = json.loads(done.stdout)["trials"]
    assert (died["seconds"], "out of memory" in died["rejected"]) == (None, True)
    assert smaller["overrides"] == ["actor_rollout_ref.rollout.max_num_seqs=8"]
    assert smaller["decode_steps"] < own["decode_steps"] / 2
    assert [file.read_text() for file in earlier] == ['{"step": 7}\n'] * 2
    left = ("checkpoints/**/*.*", "**/events.out.*", "rlpatch-runs/*", "went-on", "validation/1.*", "outputs")
    assert not [file for pattern in left for file in shell.folder.glob(pattern)]
