import codecs
import errno
import gzip
import json
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlpatch.core.errors import RecordError
from rlpatch.telemetry import record
from rlpatch.telemetry.collector import Collector, Delivery
from rlpatch.telemetry.record import read_record
from rlpatch.telemetry.rows import Destination
from rlpatch.tools.report.status import status_of
from tests.support import ROOT, status

FORMAT_1 = ROOT / "tests/unit/telemetry/format-1.jsonl"
REUSES_TMP_PATH = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def process(name, rank, state="applied"):
    patches = {"timing": {"state": state, "reason": state, "calls": 3}}
    return {
        "kind": "process",
        "process": name,
        "role": "actor",
        "rank": rank,
        "position": {"dp": rank},
        "patches": patches,
    }


def work(name, began, backward, wait=0.0):
    times = {"phases": {"backward": backward, "grad_sync": wait}, "wait": {"grad_sync": wait}}
    return {"kind": "work", "process": name, "began": began, "ended": began + backward + wait, **times}


def step(number, began, ended):
    return {
        "kind": "step",
        "process": "driver",
        "step": number,
        "began": began,
        "ended": ended,
        "seconds": ended - began,
    }


class Job:
    def __init__(self, folder):
        self.destination = Destination(str(folder), "run-1-a", {})
        self.collector = Collector(self.destination)
        self.send(process("a", 0), process("b", 1))

    def send(self, *entries, host=None, clock_error=0.0):
        return self.collector.receive(Delivery(host or self.collector._host, time.time() + clock_error, list(entries)))

    def backward_by_step(self, name):
        return [ended_step.usage[name].phases["backward"] for ended_step in read_record(self.destination.path).steps]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_the_summary_tells_the_busy_rank_from_the_waiting_one(job):
    summary = job.send(work("a", 10, 1, wait=2), work("b", 10, 3), step(1, 10, 20)).summary
    assert (summary["rlpatch/backward_s/mean"], summary["rlpatch/backward_s/max"]) == (2, 3)
    assert (summary["rlpatch/busiest_rank"], summary["rlpatch/wait_s/max"], summary["rlpatch/work_s/max"]) == (1, 2, 3)


def test_work_lands_in_its_own_step_however_late_it_arrives(job):
    job.send(work("a", 0, 7), work("a", 10, 1), step(41, 10, 20), work("a", 21, 2))
    job.send(work("a", 15, 4), step(42, 20, 30), work("a", 31, 8))
    assert job.backward_by_step("a") == [5, 2]
    rank = status(job.destination.path)["ranks"][0]
    assert (rank["phases"]["backward"], rank["per_step"]["phases"]["backward"]) == (22, 3.5)


def test_a_host_with_a_wrong_clock_is_corrected(job):
    job.send(work("b", 3600 + 12, 3), host="elsewhere", clock_error=3600)
    job.send(step(1, 10, 20))
    assert job.backward_by_step("b") == [3]


def test_trouble_in_one_process_is_the_state_of_the_run(job):
    job.send(process("c", 2, "unsupported"))
    timing = status(job.destination.path)["patches"]["timing"]
    assert (timing["state"], timing["calls"], timing["processes"]) == (
        "unsupported",
        9,
        {"applied": 2, "unsupported": 1},
    )


def test_a_patch_that_works_in_the_driver_is_not_hidden_by_idle_ranks(job):
    idle, busy = ({"balance": {"state": state, "calls": 1}} for state in ("pending", "applied"))
    job.send({"kind": "process", "process": "a", "patches": idle}, {"kind": "process", "process": "d", "patches": busy})
    assert status(job.destination.path)["patches"]["balance"]["state"] == "applied"


def test_an_entry_of_an_unknown_kind_is_counted(job):
    job.send({"kind": "later"})
    assert status(job.destination.path)["unknown_rows"] == 1


def test_the_record_goes_on_after_a_full_disk(job, monkeypatch):
    def full_after_half_a_line(path, *_, **__):
        with open(path, "ab") as file:
            file.write(b'{"kind":"wo')
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(record, "open", full_after_half_a_line, raising=False)
        reply = job.send(process("c", 2), work("c", 10, 1), step(1, 10, 20))
    assert "No space left" in reply.problem
    assert reply.summary["rlpatch/backward_s/max"] == 1

    job.send(work("c", 21, 2), step(2, 20, 30))
    after = status(job.destination.path)
    assert (after["last_step"], after["damaged_lines"], after["ranks"][2]["dp"]) == (2, 1, 2)


def test_a_stored_record_of_format_1_opens_whole():
    report = status(FORMAT_1)
    assert (report["steps"], report["damaged_lines"], report["patches"]["autograd_leak"]["state"]) == (2, 0, "applied")
    assert [(rank["role"], rank.get("pp")) for rank in report["ranks"]] == [
        ("actor_rollout_ref", 0),
        ("actor_rollout_ref", 1),
        ("driver", None),
    ]
    entries = [json.loads(line) for line in FORMAT_1.read_text().splitlines()]
    backward = sum(entry.get("phases", {}).get("backward", 0) for entry in entries)
    assert sum(rank["phases"].get("backward", 0) for rank in report["ranks"]) == pytest.approx(backward)


@REUSES_TMP_PATH
@given(st.data())
def test_a_record_cut_anywhere_keeps_every_whole_step(tmp_path, data):
    whole = FORMAT_1.read_bytes()
    kept = whole[: data.draw(st.integers(whole.index(b"\n"), len(whole)))]
    (tmp_path / "cut").write_bytes(kept)
    complete_lines = [line for line in kept.split(b"\n") if line in whole.split(b"\n")]
    assert len(read_record(tmp_path / "cut").steps) == sum(b'"kind":"step"' in line for line in complete_lines)


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@REUSES_TMP_PATH
@given(st.data())
def test_an_entry_with_a_wrong_value_never_breaks_the_reader(tmp_path, data):
    entries = [json.loads(line) for line in FORMAT_1.read_text().splitlines()]
    entry = entries[data.draw(st.integers(1, len(entries) - 1))]
    entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(JSON)
    (tmp_path / "odd").write_text("\n".join(map(json.dumps, entries)))
    report = status_of(read_record(tmp_path / "odd"))
    assert report["steps"] >= 1
    assert report["damaged_lines"] <= 1


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: ("\n" + text.replace("\n", "\n\n")).encode() + b"\0" * 99,
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_record_as_people_save_it_reads_the_same(tmp_path, save):
    (tmp_path / "saved").write_bytes(save(FORMAT_1.read_text()))
    assert status(tmp_path / "saved") == status(FORMAT_1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an rlpatch run record"),
        (b"step:1 - loss:2\n" * 50, "not an rlpatch run record"),
        (b'{"kind": "other"}\n', "not an rlpatch run record"),
        (bytes(range(256)), "not an rlpatch run record"),
        (b'{"kind": "run", "format": 99}\n', "has format 99.*upgrade"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, content, message):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(RecordError, match=message):
        read_record(tmp_path / "other")
