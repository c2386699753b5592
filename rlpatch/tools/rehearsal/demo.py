"""The launch that `rlpatch demo` rehearses: a small random model on sums, in the format of GSM8K.

It has the two properties of a real job that rlpatch saves most on. A prompt is much longer than its responses, and
about a quarter of the groups have equal rewards, and so zero advantages (see `shrink.data.bonus`).
"""

import random
from dataclasses import replace
from pathlib import Path

from rlpatch.core.source import InstalledRelease
from rlpatch.tools.rehearsal import task
from rlpatch.tools.rehearsal.launch.reading import Command, read_command

MODEL_WIDTH = 256  # enough for the model's work to outweigh the trainer's
PROBLEMS = 256
WORKED_EXAMPLES = 12


def prepare(release: InstalledRelease, folder: Path) -> Command:
    """Write the model and the problems into a new folder, and return the trainer's launch on them."""
    task.write_tokenizer(folder / "model", task.PLAIN_CHAT)
    task.write_model(folder / "model", width=MODEL_WIDTH)
    generator = random.Random(0)
    task.write_parquet(folder / "problems.parquet", [_problem(index, generator) for index in range(PROBLEMS)])
    has_own_config = release.version is not None and release.version.release < (0, 8)
    verl_engine = "--config-name=ppo_megatron_trainer" if has_own_config else "model_engine=megatron"
    script = Path(__file__).parent / release.upstream.distribution / "demo.sh"
    return replace(read_command(script, {}, [verl_engine]), root=folder)


def _problem(index: int, generator: random.Random) -> dict[str, object]:
    """Return one sum, after some worked examples, with the columns that both trainers' GSM8K rewards read."""
    *examples, (left, right) = (generator.sample(range(100, 500), 2) for _ in range(WORKED_EXAMPLES + 1))
    text = "".join(f"What is {a} + {b}? #### {a + b}\n" for a, b in examples) + f"What is {left} + {right}?"
    return {
        "prompt": [{"role": "user", "content": text}],
        "data_source": "openai/gsm8k",
        "env_class": "gsm8k",
        "reward_model": {"style": "rule", "ground_truth": str(left + right)},
        "reward_spec": {"method": "rule", "ground_truth": str(left + right)},
        "extra_info": {"index": index},
    }
