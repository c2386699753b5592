"""Launches with the faults that users have reported, and what their settings come to."""

import re

import pytest

from rlpatch.tools.cli import main
from tests.unit.tools.check.launches import ACTOR, MEGATRON, POLICY, script

LONG_RESPONSES = f"""
    #!/bin/bash
    MODEL=Qwen/Qwen2.5-3B-Instruct
    source cluster/setup.sh "$@"
    python3 -m trainer.main_ppo \\
        algorithm.adv_estimator=grpo data.train_batch_size=1024 \\
        data.max_prompt_length=256 data.max_response_length=16384 \\
        actor_rollout_ref.model.path=$MODEL actor_rollout_ref.rollout.n=5 \\
        {ACTOR}.use_dynamic_bsz=True \\
        {ACTOR}.ppo_max_token_len_per_gpu=35000 \\
        trainer.n_gpus_per_node=$GPUS trainer.nnodes=2 \\
        +trainer.val_before_train=True 2>&1 | tee run.log
"""
PRETRAINING = """
    #!/bin/bash
    export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}
    GPUS=`python3 -c "import torch; print(torch.cuda.device_count())"`
    FUSION="${FUSION:-1}"; FSDP="${FSDP:-0}"; MEGATRON_FSDP="${MEGATRON_FSDP:-0}"; QUIET="${QUIET:-0}"
    if [ "$FSDP" -eq 1 ] || [ "$MEGATRON_FSDP" -eq 1 ]; then
        unset CUDA_DEVICE_MAX_CONNECTIONS
        #FUSION=0
    fi
    FLAGS="
        --micro-batch-size 1 \\
        --global-batch-size 8
    "
    [ "$FUSION" -eq 0 ] && FLAGS="$FLAGS --no-gradient-accumulation-fusion"
    if [ "$FSDP" -eq 1 ]; then FLAGS="$FLAGS --use-torch-fsdp2"; fi
    if [ "$MEGATRON_FSDP" -eq 1 ]; then FLAGS="$FLAGS --use-megatron-fsdp --fsdp-double-buffer"; fi
    command="torchrun --nproc_per_node $GPUS pretrain_gpt.py $FLAGS"
    if [ "$QUIET" -eq 1 ]; then command="$command >& log"; else command="$command |& tee log"; fi
    #set -o pipefail
    eval $command
    #status=$?
    grep throughput log > speeds
    rm speeds
    #exit $status
"""
NEMO = """
    from nemo import lightning as nl
    from nemo.collections import llm

    NODES = 2
    model = llm.HFAutoModelForCausalLM(model_name="google/gemma-3-4b-it")
    data = llm.MockDataModule(
        seq_length=4096,
        global_batch_size=128,
        micro_batch_size=2,
    )
    trainer = nl.Trainer(devices=8, num_nodes=NODES)
"""


def test_long_responses_draw_logits_memory_and_the_pipe(check):
    result = check(LONG_RESPONSES)
    assert {
        finding["rule"]: finding["line"] for finding in result.data["findings"] if finding["severity"] != "note"
    } == {
        "logits-memory": 9,
        "masked-by-pipe": 11,
    }
    logits = 35000 * 151936 * 2 / 1e9
    assert [result.meaning[f"logits{name}_gb"] for name in ("", "_peak", "_peak_patched")] == [
        round(logits * copies, 1) for copies in (1, 2, 1.1)
    ]


def test_both_fusion_conflicts_and_both_masked_exits_are_found_with_no_hint(check):
    result = check(PRETRAINING)
    assert result.rules("warning") == ["fsdp-fusion", "fsdp-fusion", "masked-by-pipe", "masked-by-trailing-command"]
    assert {finding["message"].split(":")[0] for finding in result.found("fsdp-fusion")} == {
        "With FSDP=1",
        "With MEGATRON_FSDP=1",
    }


@pytest.mark.parametrize("switch", ["FSDP=1", "MEGATRON_FSDP=1"])
def test_a_fusion_conflict_that_will_happen_is_an_error_until_the_script_is_fixed(check, switch):
    options = ("--env", switch, "--trainer", "megatron-core==0.18.2")
    assert check(PRETRAINING, *options).rules("error") == ["fsdp-fusion"]
    fixed = PRETRAINING.replace("#", "").replace("!/bin/bash", "")
    assert check(fixed, *options).data["findings"] == []


def test_nemos_global_batch_size_is_unread_for_a_hugging_face_model(check):
    result = check(NEMO, name="train.py")
    (finding,) = result.found("unread-setting")
    assert (finding["severity"], finding["line"]) == ("warning", 8)
    assert "accumulate_grad_batches=4" in finding["fix"]
    assert result.meaning["samples_per_optimizer_step"] == 32
    fixed = check(NEMO.replace("devices=8", "devices=8, accumulate_grad_batches=4"), name="train.py")
    assert (fixed.rules("warning"), fixed.meaning["samples_per_optimizer_step"]) == ([], 128)
    assert check(NEMO.replace("HFAutoModelForCausalLM", "GPTModel"), name="train.py").data["findings"] == []


@pytest.mark.parametrize(
    ("kind", "changes", "figures"),
    [
        ("fsdp", "", (8, 64, 8, 2, 4)),
        ("fsdp", "trainer.nnodes=2", (16, 64, 4, 2, 2)),
        ("fsdp", f"{ACTOR}.ppo_micro_batch_size_per_gpu=8", (8, 64, 8, 8, 1)),
        ("fsdp", f"{ACTOR}.ppo_mini_batch_size=32 {ACTOR}.ulysses_sequence_parallel_size=2", (4, 128, 32, 2, 16)),
        ("fsdp", f"{ACTOR}.use_dynamic_bsz=True {ACTOR}.ppo_max_token_len_per_gpu=7000", (8, 64, 8, 3, None)),
        ("megatron", f"{MEGATRON}.tensor_model_parallel_size=2 {MEGATRON}.context_parallel_size=2", (2, 64, 32, 2, 16)),
        ("skyrl-megatron", f"{POLICY}.pipeline_model_parallel_size=4", (2, 64, 32, 1, 32)),
        ("lm", "--tensor-model-parallel-size=2", (4, 64, 16, 2, 8)),
    ],
)
def test_each_knob_changes_its_own_figures(check, kind, changes, figures):
    names = ("data_parallel_ranks", "samples_per_optimizer_step", "samples_per_rank", "samples_per_micro_batch")
    meaning = check(script(kind, changes)).meaning
    assert tuple(map(meaning.get, (*names, "micro_batches_per_optimizer_step"))) == figures


def test_the_vocabulary_comes_from_the_models_own_config(check, tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 500000}')
    meaning = check(script("fsdp", f"actor_rollout_ref.model.path={tmp_path}")).meaning
    assert meaning["logits_gb"] == round(2 * 2048 * 500000 * 2 / 1e9, 1)
    assert "logits_gb" not in check(script("fsdp", "actor_rollout_ref.model.path=/models/mine")).meaning


def test_the_text_has_the_answer_then_the_place_and_the_fix_then_the_figures(tmp_path, capsys):
    (tmp_path / "a.sh").write_text(script("fsdp", f"{ACTOR}.ppo_micro_batch_size_per_gpu=3"))
    assert main(["check", "a.sh", "--trainer", "verl==0.9.1", "--gpu-memory", "80"]) == 1
    answer, findings, detail = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert answer[0].startswith("1 error, 0 warnings, 0 notes in a.sh. Do not queue it")
    assert re.fullmatch(r"With rlpatch, \d+ of .* act\. In the rollout, .* least \d+ GB .* has 86 GB .*", answer[1])
    first, fix, source = findings
    assert first.startswith("a.sh:15: error: A rank's 8 samples")
    assert (fix.split()[0], source.split()[0]) == ("fix:", "source:")
    assert any(line.split()[:5] == ["64", "samples", "per", "optimizer", "step"] for line in detail)


def test_the_answer_covers_only_the_files_whose_launch_was_followed(tmp_path, capsys):
    (tmp_path / "good.sh").write_text(script("fsdp"))
    (tmp_path / "other.sh").write_text("./train\n")
    assert main(["check", "good.sh", "other.sh"]) == 2
    assert capsys.readouterr().out.startswith("0 errors, 0 warnings, 0 notes in good.sh. ")
    assert main(["check", "other.sh"]) == 2
    assert "0 errors" not in capsys.readouterr().out
