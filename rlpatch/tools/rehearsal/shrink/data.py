"""Choose a rehearsal's prompts: the user's shortest, or synthetic ones if those files are not on this machine."""

import io
import itertools
import json
import os
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import plan
from rlpatch.tools.rehearsal.shrink.model import Model
from rlpatch.tools.rehearsal.task import compute_score

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Row = dict[str, Any]
ROWS_READ = 1000  # from the start of each file
VALIDATION_ROWS = 4
IMAGE_TOKENS = 10
MARGIN = 8  # tokens, for what a trainer adds to a prompt


@dataclass(frozen=True)
class Data:
    """The Parquet files that a rehearsal trains and validates on."""

    training: str
    validation: str
    longest: int  # prompt, in tokens
    is_users: bool  # false for synthetic prompts


def prepare(files: object, count: int, model: Model, prompt_key: str, image_key: str | None = None) -> Data:
    """Write `count` prompts from the launch's `files` into the rehearsal's folder. Too few are repeated."""
    import pyarrow
    import pyarrow.parquet
    from transformers import AutoTokenizer

    names = [str(file) for file in (files if isinstance(files, list) else [files])]
    missing = [name for name in names if not os.path.isfile(os.path.expanduser(name))]
    user_rows = [row for name in names if name not in missing for row in _rows(Path(name).expanduser())]
    if missing:
        rest = "the other files are used" if user_rows else "synthetic prompts and a synthetic reward are used"
        journal.left_out(f"The data in {', '.join(missing)} is not on this machine, so {rest}.")
    rows = user_rows or list(_synthetic_rows(count, prompt_key, image_key if model.sees_images else None))
    rows = sorted(rows, key=lambda row: len(str(row.get(prompt_key))))[:count]
    rows = list(itertools.islice(itertools.cycle(rows), count))
    random.Random(0).shuffle(rows)
    paths = [str(plan.current().shared / f"{part}.parquet") for part in ("training", "validation")]
    for path, part in zip(paths, (rows, rows[:VALIDATION_ROWS]), strict=True):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), path)
    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    longest = max(_length(tokenizer, row.get(prompt_key)) for row in rows)
    return Data(paths[0], paths[1], longest + MARGIN, bool(user_rows))


def _length(tokenizer: "PreTrainedTokenizerBase", prompt: object) -> int:
    """Return the prompt's length in tokens. One that is not a conversation is left for the trainer to refuse."""
    is_chat = isinstance(prompt, list) and tokenizer.chat_template
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False) if is_chat else str(prompt)
    return len(tokenizer.encode(text)) + IMAGE_TOKENS * text.count("<image>")


def _rows(file: Path) -> list[Row]:
    import pyarrow.parquet

    if file.suffix == ".parquet":
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(ROWS_READ)
        return [row for batch in itertools.islice(batches, 1) for row in batch.to_pylist()]
    with file.open("rb") as lines:
        if lines.peek().lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"["):
            return list(json.load(lines)[:ROWS_READ])
        return [json.loads(line) for line in itertools.islice(lines, ROWS_READ) if line.strip()]


def _synthetic_rows(count: int, prompt_key: str, image_key: str | None) -> Iterator[Row]:
    generator = random.Random(0)
    for index in range(count):
        text = f"{'<image>' if image_key else ''}{index}. Write" + " letters" * generator.randint(0, 4)
        answer = {"style": "rule", "ground_truth": str(index)}
        row: Row = {prompt_key: [{"role": "user", "content": text}], "data_source": "letters", "env_class": "letters"}
        row |= {"reward_model": answer, "reward_spec": answer, "extra_info": {"index": index}}
        if image_key:
            row[image_key] = [{"bytes": _picture(generator)}]
        yield row


def _picture(generator: random.Random) -> bytes:
    from PIL import Image

    size, file = (32 * generator.randint(1, 3), 64), io.BytesIO()
    Image.frombytes("RGB", size, generator.randbytes(3 * size[0] * size[1])).save(file, "PNG")
    return file.getvalue()


def bonus(response: str, task: object) -> float:
    """Return what is added to a response's reward, since a small model may solve nothing and so have no gradient.

    A quarter of the tasks get none, as a real batch has groups whose rewards are all equal.
    """
    if not plan.current().has_bonus or zlib.crc32(repr(task).encode()) % 4 == 3:
        return 0.0
    return compute_score(response) + zlib.crc32(response.encode(errors="replace")) % 16 / 32
