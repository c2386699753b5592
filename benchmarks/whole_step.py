"""Model the whole step of five public runs: under default flags, and with the engine settings that `tune` would find.

Nothing is run or timed. Each row is `rlpatch check --log`'s forecast, from the run's settings and the means of its log,
and gives the middle of the range. Runs on FSDP are modelled as on Megatron with full recomputation, and on 80 GB H100s
where the log does not name its GPUs. Drafts are left out, since only a GPU can price them. The target is a geometric
mean of 1.5 after `tune`.

The model of generation is checked against each logged time. Its constants were fitted to the decode steps of the runs
marked so. The logs are from these repositories on GitHub:

- diqiuzhuanzhuan/verldata, `run_logs/`
- THisisPX/verl_cambricon, the TensorBoard run `qwen3_4b_grpo_n16_resp8192_megatron_tp4`
- Rabenda/verl_customize, `formal_log/`
- yushengsu-thu/verl_training_log, `gsm8k/`
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from packaging.version import Version

from rlpatch.config.model import Model
from rlpatch.tools.check.files import check_file
from rlpatch.tools.check.memory.estimate import estimate
from rlpatch.tools.check.readers.source import load
from rlpatch.tools.check.speedup import forecast_speedup, replica_of
from rlpatch.tools.forecast.decoding import generation_seconds
from rlpatch.tools.forecast.inputs import Logged

TARGET = 1.5
SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
MODELS = {  # `SIZES`, and the vocabulary
    "Qwen2-7B": (28, 3584, 28, 4, 18944, 152_064),
    "Qwen3-0.6B": (28, 1024, 16, 8, 3072, 151_936),
    "Qwen3-4B": (36, 2560, 32, 8, 9728, 151_936),
    "Qwen3-8B": (36, 4096, 32, 8, 12288, 151_936),
    "DeepSeek-7B": (30, 4096, 32, 32, 11008, 102_400),
    "Llama-3.1-8B": (32, 4096, 32, 8, 14336, 128_256),
}
RECOMPUTES = "+actor.megatron.override_transformer_config.recompute_granularity=full"
RABENDA = f"""
    train_batch_size=256 actor.ppo_mini_batch_size=256 actor.ppo_micro_batch_size_per_gpu=2 actor.use_kl_loss=True
    algorithm.use_kl_in_reward=True actor.megatron.tensor_model_parallel_size=2 {RECOMPUTES} trainer.n_gpus_per_node=4
    rollout.name=sglang rollout.n=4 rollout.tensor_model_parallel_size=4 rollout.gpu_memory_utilization=0.2
    rollout.max_num_seqs=1024 max_response_length=8192
"""


@dataclass(frozen=True)
class Run:
    model: str
    settings: str
    seconds: tuple[float, ...]  # the step, generation, the old and the reference log-probs, and the update
    lengths: tuple[float, ...]  # the mean prompt and response, the longest response, and the share at the limit
    zero_advantage: tuple[float, float, float] = (0, 0, 0)  # as `diagnose` reads the logged rewards
    gpu_gb: float = 80


RUNS = {
    "Qwen2-7B, eager, most groups right": Run(
        "Qwen2-7B",
        """
        train_batch_size=1024 actor.ppo_mini_batch_size=256 actor.ppo_micro_batch_size_per_gpu=4 rollout.name=vllm
        actor.megatron.tensor_model_parallel_size=2 actor.megatron.pipeline_model_parallel_size=2 rollout.n=5
        rollout.gpu_memory_utilization=0.6 rollout.max_num_seqs=1024 rollout.enforce_eager=True max_response_length=1024
        """,
        (209.5, 45.7, 52.2, 0, 109.9),
        (93.6, 159.8, 1003, 0.001),
        (0.89, 0.94, 0.97),
    ),
    "Qwen3-4B, eager, small cache (fitted)": Run(
        "Qwen3-4B",
        f"""
        train_batch_size=8 actor.ppo_mini_batch_size=8 actor.use_dynamic_bsz=True actor.ppo_max_token_len_per_gpu=12288
        actor.megatron.tensor_model_parallel_size=4 {RECOMPUTES} rollout.name=vllm rollout.n=16 max_response_length=8192
        rollout.gpu_memory_utilization=0.35 rollout.max_num_seqs=32 rollout.enforce_eager=True
        """,
        (338.2, 261.2, 18.2, 0, 56.5),
        (168.3, 6765, 8192, 0.508),
        (0.66, 0.80, 0.91),
        gpu_gb=40,
    ),
    "Qwen3-8B, KL, small cache (fitted)": Run(
        "Qwen3-8B", RABENDA, (891.4, 547.9, 58.1, 60.8, 221.5), (89.8, 4336, 8192, 0.161)
    ),
    "Qwen3-4B-Instruct, KL, small cache (fitted)": Run(
        "Qwen3-4B",
        f"{RABENDA} actor.ppo_micro_batch_size_per_gpu=4",
        (270.2, 155.3, 21.5, 22.4, 67.2),
        (89.8, 1487, 8192, 0.027),
    ),
    "DeepSeek-7B, KL, eager": Run(
        "DeepSeek-7B",
        f"""
        train_batch_size=1024 actor.ppo_mini_batch_size=256 actor.ppo_micro_batch_size_per_gpu=80 actor.use_kl_loss=True
        actor.megatron.tensor_model_parallel_size=2 {RECOMPUTES} rollout.name=vllm rollout.n=5 max_response_length=1024
        rollout.gpu_memory_utilization=0.6 rollout.max_num_seqs=1024 rollout.enforce_eager=True
        """,
        (74.0, 38.5, 5.6, 5.9, 23.2),
        (82.6, 133.4, 647, 0),
    ),
}
ONLY_TO_CHECK = {  # more of Rabenda's logs, which nothing was fitted to
    "Qwen3-8B on GSM8K": Run("Qwen3-8B", RABENDA, (361.5, 185.2, 27.2, 38.7, 107.7), (82.9, 1678, 8192, 0.044)),
    "Qwen3-4B on GSM8K": Run("Qwen3-4B", RABENDA, (220.1, 121.3, 17.1, 19.6, 58.9), (82.9, 1306, 8192, 0.010)),
    "Qwen3-0.6B on MATH": Run("Qwen3-0.6B", RABENDA, (393.9, 319.7, 13.7, 12.2, 47.0), (89.8, 4058, 8192, 0.221)),
    "Llama-3.1-8B on MATH": Run("Llama-3.1-8B", RABENDA, (149.1, 45.2, 12.9, 30.2, 58.4), (170.6, 99.9, 6803, 0.001)),
}


def job_of(run):
    def in_full(word):
        plus, key = "+" * word.startswith("+"), word.lstrip("+")
        section = key.partition("=")[0].partition(".")[0]
        return (
            plus
            + {"actor": "actor_rollout_ref.", "rollout": "actor_rollout_ref.", "algorithm": "", "trainer": ""}.get(
                section, "data."
            )
            + key
        )

    *sizes, vocabulary = MODELS[run.model]
    model = Model(run.model, dict(zip(SIZES, sizes, strict=True), vocab_size=vocabulary, head_dim=128))
    launch = "python3 -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo"
    with tempfile.NamedTemporaryFile("w", suffix=".sh") as script:
        print(launch, *map(in_full, run.settings.split()), file=script, flush=True)
        checked = check_file(
            load(Path(script.name), {}, []), {"verl": Version("0.9.1")}, model=model, gpu_gb=run.gpu_gb
        )
    return checked.verdicts[0].job


def main():
    default, tuned = [], []
    for name, run in (RUNS | ONLY_TO_CHECK).items():
        job, logged = job_of(run), Logged(*run.seconds, *run.lengths, 0.6, run.zero_advantage)
        modelled_s = generation_seconds(replica_of(job, estimate(job)), logged)
        print(f"{name}: generation {logged.generation_s:.0f} s logged, {modelled_s:.0f} s modelled")
        if name in RUNS:
            forecast = forecast_speedup(job, lambda *_, logged=logged: logged)
            best = (forecast["raise_it"] or [{"overrides": ["no change"], "step": forecast["step"]}])[0]
            default.append(geometric_mean(forecast["step"]))
            tuned.append(geometric_mean(best["step"]))
            changes = " ".join(override.rpartition("rollout.")[2] for override in best["overrides"])
            print(
                f"  a step: x{default[-1]:.2f} {forecast['step']}, and x{tuned[-1]:.2f} {best['step']} with {changes}"
            )
    print(f"Modelled geometric mean: x{geometric_mean(default):.2f}, and x{geometric_mean(tuned):.2f} after tune")
    return int(geometric_mean(tuned) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
