"""A log as people save it gives the clean log's answer, and anything else is refused at once."""

import bz2
import gzip
import io
import json
import lzma
import random
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlpatch.telemetry.saved import LONGEST_LINE
from rlpatch.tools.cli import main
from tests.unit.telemetry.test_record import REUSES_TMP_PATH
from tests.unit.tools.diagnose.simulated import Simulated, megatron_log, record, verl_log

METRICS = list(Simulated(steps=60, creep=0.3).metrics())
VERL = verl_log(METRICS)
LOGS = {
    "verl": VERL,
    "jsonl": "".join(json.dumps({"step": n, "data": row}) + "\n" for n, row in enumerate(METRICS, 1)),
    "megatron": megatron_log([2 + number / 100 for number in range(60)]),
}


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": lambda text: text[:-1],
    "slurm": prefixed(" 3: "),
    "kubernetes": prefixed("[pod/head-x7/ray] 2026-01-05T10:00:00.123456789Z "),
    "torchrun": prefixed("[default7]:"),
    "progress bar": prefixed("\rTraining Progress:  4%|▍   | 4/105 [14:10<5:55:01, 210.9s/it]\x1b[A"),
    "docker": lambda text: "".join(json.dumps({"log": line}) + "\n" for line in text.splitlines(keepends=True)),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "a latin-1 byte": lambda text: f"café\n{text}".encode("latin-1"),
    "gbk": lambda text: f"开始训练\n{text}".encode("gbk"),
    "zeros from a crash": lambda text: text + "\0" * 5000,
    "zeros from rotation": lambda text: "\0" * 4999 + text,
    "gzip": lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode(), 1),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize(
    ("log", "form"), [(log, form) for log in LOGS for form in SAVED if (log, form) != ("jsonl", "docker")]
)
def test_it_reads_as_the_clean_log_does(diagnosed, log, form):
    clean = diagnosed(LOGS[log])
    assert (clean["timed_steps"], clean["findings"][0]["kind"]) == (60, "creep")
    assert diagnosed(SAVED[form](LOGS[log])) == clean


@pytest.mark.parametrize("width", [80, 121, 204])
def test_lines_that_a_terminal_wrapped_are_joined(diagnosed, width):
    pieces = re.findall(f".{{1,{width}}}", re.sub("\x1b.*?m", "", VERL))
    assert diagnosed("".join(f"{piece.rstrip()}\n" for piece in pieces)) == diagnosed(VERL)


def test_standard_input(diagnosed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(gzip.compress(VERL.encode())))))
    assert main(["diagnose", "--json", "-"]) == 1
    assert json.loads(capsys.readouterr().out) == diagnosed(VERL) | {"source": "standard input"}


def test_a_log_of_many_pieces_loses_no_step(diagnosed):
    chatter = "(WorkerDict pid=5) é" * 2000
    assert diagnosed(VERL.replace("\n", f"\n{chatter}\n")) == diagnosed(VERL)


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress])
def test_an_archive_with_a_damaged_end_says_so(diagnosed, compress):
    result = diagnosed(compress(VERL.encode())[:-4])
    assert result["timed_steps"] == 60
    assert "cut short" in result["notes"][0]


@pytest.mark.parametrize("command", ["diagnose", "status"])
def test_an_archive_with_nothing_readable_is_not_called_empty(tmp_path, refused, command):
    (tmp_path / "log.gz").write_bytes(gzip.compress(VERL.encode())[:12])
    assert "cut short or damaged" in refused(command, "log.gz")


def test_an_archive_cut_short_gives_what_came_before(diagnosed):
    packed = gzip.compress(VERL.encode())
    result = diagnosed(packed[: len(packed) // 2])
    assert 20 < result["timed_steps"] < 35
    assert "cut short" in result["notes"][0]


@pytest.mark.parametrize("command", ["diagnose", "report"])
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (random.Random(0).randbytes(9999), "is binary"),
        (b"PK\x03\x04" + b"a" * 99, "save a spreadsheet as CSV"),
        (b"Dear team,\nstep 3 is slow.\n", "has no training steps"),
        (b"Step,loss\n1,0.5\n", "has no training steps"),
        (b'{"step": ' + b"[" * 99_999, "has no training steps"),
    ],
    ids=range(8),
)
def test_another_kind_of_file_is_refused_with_the_formats(tmp_path, refused, command, content, problem):
    (tmp_path / "other").write_bytes(content)
    message = refused(command, "other")
    assert problem in message
    assert all(name in message for name in ("verl", "SkyRL", "Megatron", "DeepSpeed", "NeMo", "W&B", "TensorBoard"))
    assert [file.name for file in tmp_path.iterdir()] == ["other"]


@pytest.mark.parametrize("command", ["diagnose", "status"])
def test_the_limit_on_a_line_is_named(tmp_path, refused, command):
    (tmp_path / "long").write_bytes(b"x" * (LONGEST_LINE + 1))
    assert f"line of over {LONGEST_LINE:,} characters" in refused(command, "long")


def test_a_log_that_compresses_very_well_is_read(diagnosed):
    repeated = gzip.compress((b"retrying " * 999 + b"\n") * 1000)
    assert diagnosed(repeated + gzip.compress(VERL.encode())) == diagnosed(VERL)


def test_a_python_without_a_decompressor_says_so(tmp_path, refused, monkeypatch):
    (tmp_path / "log.xz").write_bytes(lzma.compress(VERL.encode()))
    monkeypatch.setitem(sys.modules, "lzma", None)
    assert re.search("cannot read log.xz: .*lzma", refused("diagnose", "log.xz"))


@pytest.mark.parametrize("command", ["diagnose", "report", "top", "trace", "status"])
def test_a_file_name_in_an_error_stays_text(tmp_path, refused, command):
    name = "a\x1b[2J\n"
    assert "a\\x1b[2J\\n does not exist" in refused(command, name)
    (tmp_path / name).touch()
    assert "a\\x1b[2J\\n is" in refused(command, name)


ODD = st.sampled_from(["", "\n", "0", "-1", "1e999", "1e300", "1e-300", "nan", "9" * 400, '"', ",", " - ", "null"])
CSV = "Step,timing_s/step,perf/total_num_tokens\n" + "".join(f"{n},{9 + n % 3},{900 + n}\n" for n in range(30))


@REUSES_TMP_PATH
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", [*LOGS.values(), CSV, record(20, ranks=2)], ids=[*LOGS, "csv", "record"])
@given(seed=st.integers(), odd=ODD, share=st.sampled_from([0.002, 0.05, 0.5]))
def test_damaged_numbers_never_break_it(tmp_path, capsys, text, seed, odd, share):
    draw = random.Random(seed).random
    (tmp_path / "log").write_text(re.sub(r"\d[\d.]*", lambda number: odd if draw() < share else number[0], text))
    code = main(["diagnose", "--json", "log"])
    out, err = capsys.readouterr()
    assert err.count("\n") == 1 if code == 2 else json.loads(out, parse_constant=pytest.fail)["verdict"]
