"""`rlpatch rehearse`, as a user runs it."""

import json

import pytest

from rlpatch.tools.rehearsal.task import Task
from tests.e2e.jobs import matrix
from tests.support import RELEASE, TRAINER, claimed

pytestmark = claimed("Pairwise matrix of features")
only_verl = pytest.mark.skipif(TRAINER != "verl", reason="the launch is in verl's words")
ENTRY_POINT = """
    import runpy

    import rlpatch

    if __name__ == "__main__":
        rlpatch.apply(gc={{"every": 1}})
        open("started", "w").close()
        try:
            open("{outside}", "w")
        except PermissionError:
            pass
        runpy.run_module("{module}", run_name="__main__", alter_sys=True)
"""
REWARD = """
    def score(solution_str, **_):
        print("the user's reward was called")
        return len(solution_str) / 10
"""
OWN_FILES = {
    "verl": (
        "actor_rollout_ref.model.path=task/model data.train_files=task/prompts.parquet trainer.logger=[wandb] "
        "reward.custom_reward_function.path=reward.py reward.custom_reward_function.name=score"
    ),
    "skyrl": "trainer.policy.model.path=task/model data.train_data=[task/prompts.parquet] trainer.logger=wandb "
    "environment.env_class=letters",
}[TRAINER]


def write_launch(shell, *extra, program=None):
    """Write the matrix's plainest launch as `train.sh`, and return the trainer's entry module."""
    plainest = tuple(next(iter(feature)) for feature in matrix.FEATURES)
    _, module, *arguments = matrix.arguments(plainest)
    shell.write("train.sh", f"touch ran\npython3 {program or f'-m {module}'} {' '.join((*arguments, *extra))}\n")
    return module


def rehearse(shell, *options, status, **variables):
    """Rehearse `train.sh` for one step, and return the process and `result.json`."""
    done = shell.rlpatch("rehearse", "train.sh", "--steps=1", *options, status=status, timeout=900, **variables)
    (saved,) = shell.folder.glob("rlpatch-runs/*/result.json")
    return done, json.loads(saved.read_text())


def tie_embeddings(model):
    """Save the model again, with its head tied to its embedding."""
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model)
    loaded.config.tie_word_embeddings, loaded.lm_head.weight = True, loaded.get_input_embeddings().weight
    loaded.save_pretrained(model)


def test_the_users_own_entry_point_model_data_and_reward_are_rehearsed(shell):
    tie_embeddings(Task(shell.folder / "task").write().model)
    module = write_launch(shell, OWN_FILES, program="main.py")
    shell.write("main.py", ENTRY_POINT.format(module=module, outside=shell.folder / "outside"))
    shell.write("reward.py", REWARD)
    before = set(shell.folder.rglob("*"))

    done, result = rehearse(shell, "--json", status=0)

    assert json.loads(done.stdout) == result
    assert (result["verdict"], result["gap"] < 1e-5) == ("equal", True)
    assert "patched: optimizer step 2" in done.stderr
    assert [result["patches"][name]["state"] for name in ("logits", "gc", "timing")] == ["applied"] * 3
    assert result["changed"]["trainer.logger"][0] in ("wandb", ["wandb"])
    assert not any(key.startswith("model.config") for key in result["changed"])
    (refused,) = result["left_out"]
    assert str(shell.folder / "outside") in refused
    made = {path.relative_to(shell.folder).parts[0] for path in set(shell.folder.rglob("*")) - before}
    assert made == {"rlpatch-runs"}
    stock_log = next(shell.folder.glob("rlpatch-runs/*/stock/job.log")).read_text()
    assert "rlpatch: recording" not in stock_log
    assert ("the user's reward was called" in stock_log) == (TRAINER == "verl")


@only_verl
def test_a_launch_that_stock_cannot_train_gets_the_trainers_own_error(shell):
    write_launch(shell, "data.train_batch_size=8")  # fewer prompts than a mini-batch has, which shrinking would hide
    done, result = rehearse(shell, status=2)
    assert result["verdict"] == "stock_fails"
    answer, error, _, next_step = done.stdout.splitlines()[:4]
    assert answer == "The launch does not train here, even without rlpatch."
    assert "must be >= actor.ppo_mini_batch_size (16)" in error
    assert next_step.startswith("Correct the launch")


@only_verl
@pytest.mark.slow
def test_a_patch_that_changes_the_gradient_is_caught(shell):
    ranks_tokens = ("loss_mode=kl_cov", "kl_cov_ratio=0.3", "ppo_kl_coef=10")  # within each micro-batch
    tight = ("use_dynamic_bsz=True", "ppo_max_token_len_per_gpu=1024")  # with more room, both planners may agree
    write_launch(
        shell, *matrix.under(f"{matrix.ACTOR}.policy_loss", *ranks_tokens), *matrix.under(matrix.ACTOR, *tight)
    )
    forced = {"RLPATCH_BALANCE_FORCE": "1", "RLPATCH_PACK_FORCE": "1"}
    done, result = rehearse(shell, status=1, **forced, RLPATCH_VERIFY="0")  # which would turn them off again
    assert (result["verdict"], result["gap"] > 1e-3) == ("differs", True)
    assert "THE GRADIENTS DIFFER" in done.stdout


@pytest.mark.slow
def test_bf16_is_rehearsed_with_its_own_tolerance(shell):
    write_launch(shell)
    _, result = rehearse(shell, "--bf16", status=0)
    assert 1e-5 < result["gap"] < result["tolerance"]


@pytest.mark.skipif(TRAINER != "verl" or RELEASE.version.release >= (0, 9), reason="this release has no such fault")
@pytest.mark.slow
def test_a_gradient_that_backports_corrects_is_put_down_to_the_trainer(shell):
    write_launch(shell, "++actor_rollout_ref.actor.megatron.override_transformer_config.calculate_per_token_loss=True")

    _, result = rehearse(shell, status=2)

    assert result["verdict"] == "differs"
    assert "calculate_per_token_loss" in result["corrects"]
    assert result["gap"] == pytest.approx(0.5, rel=1e-3)  # on two ranks, stock's gradient is twice too large
