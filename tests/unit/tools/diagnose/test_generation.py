"""What `status`, `diagnose` and the report say about generation."""

import json

import pytest

from rlpatch.telemetry.generation.figures import METRIC_PREFIX, step_figures
from rlpatch.tools.cli import main
from tests.unit.telemetry.test_generation import BOUND_BY, FULL, entries_of, events_of, readings
from tests.unit.tools.diagnose.browser import opened
from tests.unit.tools.diagnose.simulated import record_rows
from tests.unit.tools.diagnose.test_report import PLOTTED, in_a_browser, report
from tests.unit.tools.diagnose.test_shares import run_of

SETTINGS = {
    "cache": "gpu_memory_utilization",
    "sample_limit": "max_num_seqs",
    "batched_tokens": "max_num_batched_tokens",
    "host": "enforce_eager",
    "tail": "max_response_length",
    "uneven": "tensor_model_parallel_size",
}


def record_with(replicas, steps=12):
    """Return a record in which these replicas generate at the start of every step."""
    rows = []
    for row in record_rows(steps):
        if row["kind"] == "step":
            moved = [[step._replace(ended=step.ended - 100 + row["began"]) for step in own] for own in replicas]
            rows += entries_of(*moved)
        rows.append(row)
    return "".join(json.dumps(row) + "\n" for row in rows)


def bounds_in(diagnosis):
    return [finding for finding in diagnosis["findings"] if finding["kind"] == "generation_bound"]


@pytest.mark.parametrize("bound", SETTINGS)
def test_the_bound_and_its_setting_are_named(diagnosed, tmp_path, capsys, bound):
    (finding,) = bounds_in(diagnosed(record_with(BOUND_BY[bound])))
    assert (finding["evidence"]["bound"], finding["fault"]) == (bound, False)
    assert f"`{SETTINGS[bound]}" in finding["fix"]

    assert main(["status", str(tmp_path / "log")]) == 0
    text = capsys.readouterr().out
    assert f"bound by {finding['cause']}." in text
    assert finding["fix"] in text


def test_the_trainers_own_log_of_a_patched_run_is_enough(diagnosed):
    metrics = {METRIC_PREFIX + name: value for name, value in step_figures(events_of(*BOUND_BY["cache"])).items()}
    (finding,) = bounds_in(diagnosed(run_of(metrics=metrics)))
    assert "up to 98% full, and 300 samples are preempted" in finding["message"]


def test_a_full_engine_gets_no_finding_and_status_has_each_replica(diagnosed, tmp_path, capsys):
    assert bounds_in(diagnosed(record_with([readings(FULL)] * 2))) == []
    assert main(["status", "--json", str(tmp_path / "log")]) == 0
    generation = json.loads(capsys.readouterr().out)["generation"]
    assert ([replica["decode_steps"] for replica in generation["replicas"]], generation["bounds"]) == ([100, 100], [])


@in_a_browser
def test_the_report_draws_each_replicas_running_samples(tmp_path):
    with opened(report(tmp_path, record_with([*BOUND_BY["tail"], readings(FULL)]))) as page:
        assert "Generation is bound by" in page.locator("h3").first.inner_text()
        with_tail, short = page.evaluate(PLOTTED, "Running samples")
        assert (with_tail["y"][0], with_tail["y"][-2:], short["y"][-2:]) == (64, [3, 0], [64, 0])
        assert (with_tail["x"][-1], short["x"][-1]) == pytest.approx((4, 1), abs=0.02)
