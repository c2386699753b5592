"""A toy task for a random model: answer with letters. The model, tokenizer and prompts are made offline."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

END = "<|endoftext|>"
RESPONSE_TOKENS = 8
VOCABULARY = 320
PROMPTS = 256
PROMPTS_PER_STEP = 8
GROUP_SIZE = 4
PLAIN_CHAT = (
    "{% for message in messages %}{{ message.content }}\n{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def compute_score(solution_str: str, **_: object) -> float:
    """Return the reward: the fraction of the response that is ASCII letters. The name and signature are verl's."""
    return sum(c.isascii() and c.isalpha() for c in solution_str) / max(len(solution_str), 1)


@dataclass(frozen=True)
class Task:
    """The toy task's files, in one folder."""

    folder: Path

    @property
    def model(self) -> Path:
        """Return the folder of the model and its tokenizer, in Hugging Face's format."""
        return self.folder / "model"

    @property
    def prompts(self) -> Path:
        """Return the Parquet file of prompts, which both trainers can read."""
        return self.folder / "prompts.parquet"

    def write(self, experts: int = 0, width: int = 64, vocabulary: int = VOCABULARY) -> "Task":
        """Write the tokenizer, the model and the prompts, and return this task."""
        write_tokenizer(self.model, PLAIN_CHAT)
        write_model(self.model, experts=experts, width=width, vocabulary=vocabulary)
        write_parquet(self.prompts, _letter_prompts())
        return self


def write_tokenizer(folder: Path, chat_template: str, special_tokens: Sequence[str] = ()) -> "PreTrainedTokenizerFast":
    """Save and return a tokenizer with one token for each byte, and one for each of the special tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    one_per_byte = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    one_per_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    one_per_byte.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=one_per_byte, eos_token=END, pad_token=END)
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    # transformers 5 writes a class name that transformers 4 does not know.
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return tokenizer


def write_model(folder: Path, *, width: int, experts: int = 0, vocabulary: int = VOCABULARY) -> None:
    """Save a random four-layer Qwen2 model, or a Qwen3-MoE model if it is to have experts."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    shape: dict[str, Any] = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "initializer_range": 0.1,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    }
    if experts:
        shape |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
        shape["norm_topk_prob"] = True
    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe" if experts else "qwen2", **shape)
    AutoModelForCausalLM.from_config(config).float().save_pretrained(folder)


def write_parquet(file: Path, rows: list[dict[str, Any]]) -> None:
    """Write a data set, with one row for each prompt."""
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)


def _letter_prompts() -> list[dict[str, Any]]:
    lengths = random.Random(0)
    return [
        {
            "prompt": [{"role": "user", "content": f"{index}. Write" + " letters" * lengths.randint(1, 5)}],
            "data_source": "letters",
            "env_class": "letters",
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": index},
        }
        for index in range(PROMPTS)
    ]
