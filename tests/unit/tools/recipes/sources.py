"""Small fakes of the two data sets' repositories, with their file names and columns."""

import pyarrow
import pyarrow.parquet

from rlpatch.tools.recipes import data

PROBLEMS = 64


def write_table(file, rows):
    """Write dicts as a Parquet file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)


def dapo_row(problem, answer):
    """Return one problem with DAPO-Math's columns."""
    return {
        "data_source": "math_dapo",
        "prompt": [{"content": problem, "role": "user"}],
        "ability": "MATH",
        "reward_model": {"ground_truth": answer, "style": "rule-lighteval/MATH_v2"},
    }


def write_sources(folder):
    """Write both repositories into `folder`, and return it. Problem `n` asks for `n` thousand."""
    for split, numbers in {"train": range(1, PROBLEMS + 1), "test": (70, 71)}.items():
        rows = [{"question": f"{n} times 1000?", "answer": f"<<{n}*1000={n}000>>\n#### {n},000"} for n in numbers]
        write_table(folder / f"main/{split}-00000-of-00001.parquet", rows)
    repeated = [dapo_row(f"{n} thousand?", f"{n}000") for n in range(1, PROBLEMS + 1)] * 3
    write_table(folder / "data/dapo-math-17k.parquet", [*repeated, dapo_row("Which?", "1"), dapo_row("Which?", "2")])
    return folder


def prepare_all(home):
    """Prepare both data sets where the recipes look when HOME is `home`."""
    sources = write_sources(home / "sources")
    for name in data.DATA_SETS:
        list(data.prepare(name, home / "data/rlpatch" / name, sources))
