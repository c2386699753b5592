"""Whether the measured speed-up of the passes lies in the range that `rlpatch check --log` forecasts.

    scripts/environments.py verl-0.9.1 python benchmarks/forecast.py --seed 3
    scripts/environments.py skyrl-0.5.0 python benchmarks/forecast.py --seed 5

Each launch is drawn from the seed: its lengths, groups, mini-batches, micro-batches, loss, recomputation, rewards and
free memory. Two DP ranks of real workers train on it, stock and patched, as in `free_memory.py`. Stock's times go into
a log, with only what the trainer itself would log of the batch. `check` gets that log, the launch, the model and the
device's size. Nothing generates here, and rlpatch leaves generation as it is, so the step's range follows from this
one. Nine launches in ten must be in range. The model was set up on `free_memory.py`'s launches, seeds 0 to 2, and
seed 4 on SkyRL.
"""

import json
import random
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import free_memory
import in_turn
import numpy as np

from rlpatch.tools.rehearsal.task import Task
from tests.harness.layout import Layout
from tests.harness.rollouts import make_groups

IS_VERL, WIDEST, LEAST_IN_RANGE = in_turn.TRAINER == "verl", 1.3, 0.9
SKYRL_LOSS = "trainer.algorithm.policy_loss_type=regular"  # as the test workers have it


@dataclass(frozen=True)
class Launch:
    prompt: int
    response: int
    samples: int
    mini_batches: int
    micro_batch: int | None  # samples, or None for a token budget
    has_regularizer: bool  # a KL loss on verl. SkyRL's reference needs other processes, so there an entropy bonus
    recomputes: bool
    reward: float
    concentration: float  # of the beta distribution of the prompts' difficulty, which no log shows
    headroom: float

    @classmethod
    def drawn(cls, generator):
        length, prompt_share = generator.randint(120, 260), generator.choice((0.05, 0.1, 0.25, 0.5, 0.75))
        return cls(
            prompt=round(length * prompt_share),
            response=round(length * (1 - prompt_share)),
            samples=generator.choice((4, 8)),
            mini_batches=generator.choice((1, 2, 4)),
            micro_batch=generator.choice((None, None, 2, 4)),
            has_regularizer=generator.random() < 0.5,
            recomputes=generator.random() < 0.7,
            reward=round(generator.uniform(0.15, 0.85), 2),
            concentration=round(2 ** generator.uniform(-1, 1.5), 2),
            headroom=generator.choice((1.3, 2, 3)),
        )

    def overrides(self, rows):
        chosen = in_turn.batching(rows, self.mini_batches, self.has_regularizer and IS_VERL)
        chosen += [] if IS_VERL else [f"trainer.algorithm.use_entropy_loss={self.has_regularizer}", SKYRL_LOSS]
        chosen += (
            free_memory.RECOMPUTE if self.recomputes else [] if IS_VERL else ["trainer.gradient_checkpointing=false"]
        )
        by_samples = [override.replace("=1", f"={self.micro_batch}") for override in free_memory.ONE_SAMPLE]
        return chosen + (by_samples if self.micro_batch else [in_turn.by_tokens(free_memory.BUDGET)])

    def batch(self, seed, rows):
        """Return rollouts and their rewards. The groups are evenly spaced draws, as a real batch's many would be."""
        import torch

        generator, groups = np.random.default_rng(seed), rows // self.samples
        chances = generator.beta(self.concentration * self.reward, self.concentration * (1 - self.reward), 1 << 14)
        right = np.sort(generator.binomial(self.samples, chances))
        right = generator.permutation(
            right[((np.arange(groups) + generator.random()) / groups * len(right)).astype(int)]
        )
        rewards = torch.tensor(np.arange(self.samples) < right[:, None]).float()
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        rollouts = make_groups(seed, self.prompt, self.response, 0, groups, self.samples)
        return replace(rollouts, advantages=advantages.flatten()), rewards


def metrics_of(rollouts, rewards, seconds, update_s, has_reference):
    prompts, responses = (list(map(len, part)) for part in (rollouts.prompts, rollouts.responses))
    lengths, log_probs_s = (fmean(responses), max(responses), min(responses)), seconds - update_s
    if not IS_VERL:
        return {
            **dict(zip((f"generate/{name}_num_tokens" for name in ("avg", "max", "min")), lengths, strict=True)),
            "generate/batch_padded_seq_len": max(map(int.__add__, prompts, responses)),
            f"reward/avg_pass_at_{rewards.shape[1]}": rewards.amax(1).mean().item(),
            **dict.fromkeys(("reward/avg_raw_reward", "reward/mean_positive_reward"), rewards.mean().item()),
            "timing/step": seconds,
            "timing/policy_train": update_s,
            "timing/fwd_logprobs_values_reward": log_probs_s,
        }
    passes = ("old_log_prob", "ref") if has_reference else ("old_log_prob",)
    return {
        **dict(zip((f"response_length/{name}" for name in ("mean", "max", "min")), lengths, strict=True)),
        "prompt_length/mean": fmean(prompts),
        **{f"critic/score/{name}": getattr(rewards, name)().item() for name in ("mean", "min", "max")},
        **{f"critic/advantages/{name}": getattr(rollouts.advantages, name)().item() for name in ("min", "max")},
        "timing_s/step": seconds,
        "timing_s/update_actor": update_s,
        **{f"timing_s/{name}": log_probs_s / len(passes) for name in passes},
    }


def forecast(launch, rows, task, batches, stock):
    """Return `check`'s range for the passes. Its launch has the true groups, which the workers never see."""
    config = sys.modules[f"tests.harness.{in_turn.TRAINER}.config"]
    prompts = rows // launch.samples
    groups = [
        f"{'data' if IS_VERL else 'trainer'}.train_batch_size={prompts}",
        in_turn.setting(
            *(
                f"{key}={prompts // launch.mini_batches}"
                for key in ("actor.ppo_mini_batch_size", "policy_mini_batch_size")
            )
        ),
        f"{'actor_rollout_ref.rollout.n' if IS_VERL else 'generator.n_samples_per_prompt'}={launch.samples}",
    ]
    words = config.overrides(task, Layout(dp=2, overrides=(*launch.overrides(rows), *groups)), 1000)
    entry = "verl.trainer.main_ppo" if IS_VERL else "skyrl.train.entrypoints.main_base"
    (script := task.folder / "train.sh").write_text(shlex.join(["python3", "-m", entry, *words]))
    steps = zip(batches, stock.seconds, stock.update_s, strict=True)
    rows = [metrics_of(*batch, seconds, update_s, launch.has_regularizer) for batch, seconds, update_s in steps]
    lines = (json.dumps({"step": number, "data": row}) + "\n" for number, row in enumerate([rows[0], *rows], 1))
    (log := task.folder / "log.jsonl").write_text("".join(lines))
    facts = (f"--log={log}", f"--gpu-memory={launch.headroom * stock.peak_mib / 1024}")
    done = subprocess.run([sys.executable, "-m", "rlpatch", "check", "--json", script, *facts], stdout=subprocess.PIPE)
    return json.loads(done.stdout)["forecast"]["passes"]


def main() -> int:
    given = in_turn.begin(__doc__, width=512, repeats=3, rows=64, launches=5, seed=3)
    generator, hits = random.Random(given.seed), []
    with tempfile.TemporaryDirectory() as folder:
        task = Task(Path(folder)).write(width=given.width)
        for _ in range(given.launches):
            launch = Launch.drawn(generator)
            batches = [launch.batch(seed, given.rows) for seed in range(given.repeats)]
            stock, patched = in_turn.in_turn(
                given.width,
                launch.overrides(given.rows),
                [rollouts for rollouts, _ in batches],
                [None, free_memory.FLAGS],
                headrooms=[launch.headroom],
                warm_ups=3 if launch.mini_batches < 4 else 1,
            )
            (low, high), measured = (
                forecast(launch, given.rows, task, batches, stock),
                sum(stock.seconds) / sum(patched.seconds),
            )
            hits.append(low <= measured <= high <= WIDEST * low)
            print(
                f"{launch}\n  x{measured:.2f}, forecast {low:.2f} to {high:.2f}{'' if hits[-1] else ': MISSED'}",
                flush=True,
            )
    print(f"{in_turn.RELEASE}: {sum(hits)} of {len(hits)} in range")
    return int(fmean(hits) < LEAST_IN_RANGE)


if __name__ == "__main__":
    sys.exit(main())
