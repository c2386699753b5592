"""The recipes' data sets. The trainers' own scripts for these are only in their checkouts, not in their packages.

One pair of files serves both trainers.
"""

import contextlib
import importlib.util
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlpatch.core.errors import RlpatchError
from rlpatch.core.paths import user_path

Problems = list[tuple[str, str]]  # a prompt and its answer
Fetch = Callable[[str], Path]  # from a path in the data set's repository to a local file
GSM8K_INSTRUCTION = 'Work step by step, then end with "#### " and the answer as a bare number.'
HELD_OUT = 32  # DAPO-Math has no test split, so one problem in this many becomes it


@dataclass(frozen=True)
class DataSet:
    """Where a data set comes from, and how to read it as training and test problems."""

    repository: str  # on the Hugging Face Hub
    data_source: str  # verl picks its reward function by this name
    read: Callable[[Fetch], tuple[Problems, Problems]]


def _gsm8k(fetch: Fetch) -> tuple[Problems, Problems]:
    def problems(split: str) -> Problems:
        rows = _rows(fetch(f"main/{split}-00000-of-00001.parquet"), "question", "answer")
        return [(f"{row['question']}\n{GSM8K_INSTRUCTION}", _final_number(row["answer"])) for row in rows]

    return problems("train"), problems("test")


def _final_number(solution: str) -> str:
    match = re.search(r"#### *(\S+)\s*$", solution)
    if not match:
        raise RlpatchError(f"this GSM8K solution does not end in '#### ANSWER': {solution[-80:]!r}")
    return match[1].replace(",", "")


def _dapo_math(fetch: Fetch) -> tuple[Problems, Problems]:
    """Return each problem once, without the few whose repeats have different answers, and hold some out."""
    answers = defaultdict(set)
    for row in _rows(fetch("data/dapo-math-17k.parquet"), "prompt", "reward_model"):
        answers[row["prompt"][-1]["content"]].add(row["reward_model"]["ground_truth"])
    problems = [(prompt, distinct.pop()) for prompt, distinct in answers.items() if len(distinct) == 1]
    return [problem for index, problem in enumerate(problems) if index % HELD_OUT], problems[::HELD_OUT]


DATA_SETS = {
    "gsm8k": DataSet("openai/gsm8k", "openai/gsm8k", _gsm8k),
    "dapo-math": DataSet("BytedTsinghua-SIA/DAPO-Math-17k", "math_dapo", _dapo_math),
}


def default_folder(name: str) -> Path:
    """Return the folder in which the recipes look for a data set."""
    return user_path("~/data/rlpatch") / name


def files_in(folder: Path) -> tuple[Path, Path]:
    """Return the paths of the training file and the test file in a data folder."""
    return folder / "train.parquet", folder / "test.parquet"


def prepare(name: str, folder: Path, copy: Path | None = None) -> Iterator[str]:
    """Write each split that `folder` lacks, and yield a line on each. `copy` is a download of the repository."""
    for package in ("pyarrow", "huggingface_hub"):
        if not importlib.util.find_spec(package):
            raise RlpatchError(f"preparing data needs {package}: run this in the trainer's environment")
    data_set, files = DATA_SETS[name], files_in(folder)
    fetch = copy.joinpath if copy else lambda path: _download(data_set.repository, path)
    try:
        splits = ([], []) if all(file.exists() for file in files) else data_set.read(fetch)
    except (TypeError, LookupError) as error:
        raise RlpatchError(f"{copy or 'the download'} is not laid out as {data_set.repository} is: {error!r}") from None
    for file, problems in zip(files, splits, strict=True):
        if file.exists():
            yield f"{file} is already there, and was left alone"
        else:
            _write(file, problems, data_set.data_source)
            yield f"wrote {len(problems):,} problems to {file}"


def _download(repository: str, path: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, path, repo_type="dataset"))
    except Exception as error:  # its kinds differ with the HTTP library that this release of the client uses
        advice = f"Where the Hub can be reached, `hf download {repository} --repo-type dataset --local-dir D`"
        raise RlpatchError(f"cannot download {repository}: {error}\n{advice}; then pass --from D.") from None


def _rows(file: Path, *columns: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        if missing := set(columns) - set(table.schema_arrow.names):
            raise RlpatchError(f"{file} has no column {', '.join(sorted(missing))}")
        for batch in table.iter_batches(columns=columns):
            yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise RlpatchError(f"cannot read {file}: {error}") from None


def _write(file: Path, problems: Problems, data_source: str) -> None:
    import pyarrow.parquet

    if not problems:
        raise RlpatchError(f"the source has no problems for {file.name}")
    rows = [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "data_source": data_source,
            "reward_model": {"style": "rule", "ground_truth": answer},  # verl, and SkyRL's aime
            "reward_spec": {"method": "rule", "ground_truth": answer},  # SkyRL's gsm8k
            "extra_info": {"index": index},
        }
        for index, (prompt, answer) in enumerate(problems)
    ]
    partial = file.with_name(f".{file.name}.{os.getpid()}")  # a file cut short must not pass for a whole one
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), partial)
        partial.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise RlpatchError(f"cannot write {file}: {error}") from None
