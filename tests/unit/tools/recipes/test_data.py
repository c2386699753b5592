import errno

import pyarrow.parquet
import pytest

from rlpatch.tools.cli import main
from tests.unit.tools.recipes.sources import PROBLEMS, write_sources, write_table

TRAIN = "main/train-00000-of-00001.parquet"


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return write_sources(tmp_path / "sources")


def answers(file):
    rows = pyarrow.parquet.read_table(file).to_pylist()
    return [row["reward_model"]["ground_truth"] for row in rows]


def test_gsm8k_is_downloaded_and_its_answers_are_bare_numbers(sources, tmp_path, monkeypatch):
    def download(repository, path, repo_type):
        assert (repository, repo_type) == ("openai/gsm8k", "dataset")
        return str(sources / path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert main(["recipe", "data", "gsm8k"]) == 0
    assert len(answers(tmp_path / "data/rlpatch/gsm8k/train.parquet")) == PROBLEMS
    assert answers(tmp_path / "data/rlpatch/gsm8k/test.parquet") == ["70000", "71000"]


def test_dapo_math_loses_its_repeats_and_contradictions_and_gains_a_test_split(sources, tmp_path):
    assert main(["recipe", "data", "dapo-math", "--from", "~/sources", "--to", "out"]) == 0
    train, test = answers(tmp_path / "out/train.parquet"), answers(tmp_path / "out/test.parquet")
    assert test == ["1000", "33000"]
    assert sorted(map(int, train + test)) == [n * 1000 for n in range(1, PROBLEMS + 1)]


def test_a_file_that_is_there_is_left_alone(sources, tmp_path, capsys):
    (tmp_path / "train.parquet").write_text("mine")
    assert main(["recipe", "data", "gsm8k", "--from", "sources", "--to", "."]) == 0
    assert main(["recipe", "data", "gsm8k", "--to", "."]) == 0  # which needs no download
    assert (tmp_path / "train.parquet").read_text() == "mine"
    assert capsys.readouterr().out.count("left alone") == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "cannot read"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "cannot read"),
        (lambda file: write_table(file, [{"question": "?"}]), "has no column answer"),
        (lambda file: write_table(file, [{"question": "?", "answer": "4"}]), "does not end in"),
        (lambda file: write_table(file, [{"question": "?", "answer": None}]), "is not laid out as openai/gsm8k is"),
        (lambda file: file.parents[2].joinpath("out").touch(), "cannot write"),
    ],
)
def test_a_bad_source_or_target_is_named_and_nothing_is_written(sources, tmp_path, capsys, damage, message):
    damage(sources / TRAIN)
    assert main(["recipe", "data", "gsm8k", "--from", "sources", "--to", "out"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").is_dir()


def test_without_the_hub_it_says_how_to_bring_a_copy(shell):
    done = shell.rlpatch("recipe", "data", "dapo-math", status=2, HF_HOME=str(shell.folder))  # the shell is offline
    assert "hf download BytedTsinghua-SIA/DAPO-Math-17k --repo-type dataset" in done.stderr


def test_a_full_disk_leaves_no_part_of_a_file(sources, tmp_path, capsys, monkeypatch):
    def fill_up(_, file):
        file.write_text("PAR1")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pyarrow.parquet, "write_table", fill_up)
    assert main(["recipe", "data", "gsm8k", "--from", "sources", "--to", "out"]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert list((tmp_path / "out").iterdir()) == []
