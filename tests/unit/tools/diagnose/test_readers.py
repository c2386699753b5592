"""The formats that `diagnose` reads. The real trainers write two of them in the workers' `test_logs.py`."""

import gzip
import json
import struct
import sys
from datetime import datetime, timedelta

import pytest

from rlpatch.tools.diagnose.readers.any_file import read_steps
from tests.unit.tools.diagnose.simulated import GIB, Simulated, megatron_log, skyrl_lines, verl_log


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log").write_text(text)
        return read_steps(tmp_path / "log", **options)

    return read


def listed(columns):
    return {name: pytest.approx(column.tolist(), nan_ok=True) for name, column in columns.items()}


def test_verl_of_2024_has_timers_and_no_step_time(read):
    steps = read(
        "(main_task pid=1) step:0 - val/test_score/openai/gsm8k:0.004\n"
        "(main_task pid=1) step:1 - timing/gen:20.5 - timing/ref:4.000 - timing/update_actor:9.000 - lr(1e-4):1\n"
    )
    assert (steps.format, steps.number.tolist(), steps.seconds.tolist()) == ("verl-console", [1], [33.5])
    assert (steps.unused_lines, "sum of the timers" in steps.notes[0]) == (0, True)


def test_verl_values_are_reprs_and_nested_timers_are_left_out(read):
    steps = read(
        "(TaskRunnerV1 pid=1, ip=10.0.0.2) step:7 - val-core/gsm8k/acc/mean@1:0.5 - timing_s/gen:np.float64(30.5) - "
        "timing_s/generate_sequences:29.0 - timing_s/agent_loop/slowest/response_length:4096 - "
        "timing_s/timing_s/param_sync:2.0 - timing_s/adv:5.5e-05 - timing_s/testing:9.0 - timing_s/step:40.0 - "
        "actor/perf/cpu_memory_used_gb:np.float32(2.0) - perf/total_num_tokens:np.int32(6400) - "
        "perf/throughput:20.0 [repeated 7x across cluster]\n"
    )
    assert listed(steps.phases) == {"gen": [30.5], "param_sync": [2.0], "adv": [5.5e-05]}
    assert listed(steps.pauses) == {"validation": [9.0]}
    assert (steps.figures["tokens"][0], steps.memory["node"][0], steps.gpus) == (6400, 2 * GIB, 8)


@pytest.mark.parametrize(("validation", "checkpoint"), [(1, 1), (0, 0), (0, 1)], ids=["to 0.5", "0.6", "from 0.7"])
def test_pauses_are_taken_out_only_where_the_step_time_holds_them(read, validation, checkpoint):
    rows = [{"timing_s/update_actor": 10, "timing_s/step": 11} for _ in range(6)]
    rows[2] |= {"timing_s/testing": 5, "timing_s/step": 11 + 5 * validation}
    rows[4] |= {"timing_s/testing": 5, "timing_s/save_checkpoint": 8}
    rows[4]["timing_s/step"] += 5 * validation + 8 * checkpoint
    assert read(verl_log(rows)).busy.tolist() == [11] * 6


def test_a_line_cut_inside_a_number_does_not_give_a_wrong_time(read):
    line = "step:{} - timing_s/gen:80.0 - timing_s/step:123.5 - perf/total_num_tokens:9000\n"
    steps = read(line.format(1) + line.format(2).partition("3.5")[0] + "\n" + line.format(3))
    assert (steps.number.tolist(), steps.seconds.tolist()) == ([1, 3], [123.5, 123.5])
    assert (steps.unused_lines, steps.restarts) == (1, 0)


def test_after_a_restart_the_later_steps_count_and_warm_up_begins_again(read):
    first, second = ([{"timing_s/step": seconds}] * 10 for seconds in (10, 12))
    steps = read(verl_log(first) + verl_log(second, first=6, pid=8) + verl_log(first, first=16, pid=9))
    assert steps.seconds.tolist() == [10] * 5 + [12] * 10 + [10] * 10
    assert (steps.restarts, steps.number[~steps.steady].tolist()) == (2, [1, 6, 16])


def test_a_run_that_logs_no_time_cannot_be_judged(diagnosed):
    result = diagnosed(verl_log([{"train/loss": 1.5}] * 40))
    assert (result["verdict"], result["timed_steps"], result["median_step_s"]) == ("cannot_tell", 0, None)


def test_jsonl_passes_over_nulls_text_and_a_torn_line(read):
    rows = [{"timing_s/step": 5.0, "timing_s/gen": None}, {"timing_s/step": 6.0, "perf/total_num_tokens": "many"}]
    steps = read("".join(json.dumps({"step": n, "data": row}) + "\n" for n, row in enumerate(rows, 1)) + '{"step":3,"d')
    assert (steps.format, steps.seconds.tolist(), steps.unused_lines) == ("verl-jsonl", [5, 6], 1)
    assert not steps.phases


def test_wandb_history_as_one_json_list(read):
    history = [{"_step": 1, "timing_s/step": 5.0}, {"_step": 2, "timing_s/step": "6.5"}]
    assert read(json.dumps(history)).seconds.tolist() == [5, 6.5]


def test_skyrl_timers_join_resampling_and_give_evaluation_to_the_step_before(read):
    training = (
        "batch_num_seq: 64, batch_padded_seq_len: 512",
        "avg_final_rewards: 0.1, avg_response_length: 273.5",
        *(("policy_train", 20), ("train_critic_and_policy", 20.1), ("step", 31)),
    )
    steps = read(
        skyrl_lines("Started: 'init_weight_sync_state'", ("sync_weights", 3), ("eval", 50))
        + skyrl_lines("Started: 'step'", ("generate", 10), *training, ("dump_eval_results", 1), ("eval", 40))
        + skyrl_lines("Started: 'step'", ("generate", 10), ("step", 10), "Started: 'step'", ("generate", 10), *training)
    )
    assert (steps.format, steps.seconds.tolist(), steps.restarts) == ("skyrl-timers", [31, 41], 0)
    assert listed(steps.phases) == {"generate": [10, 20], "policy_train": [20, 20]}
    assert (steps.pauses["validation"].tolist(), steps.load.tolist()) == ([40, 0], [64 * 273.5] * 2)


def test_skyrl_console_is_not_misled_by_a_model_that_numbers_its_steps(read):
    steps = read(
        skyrl_lines("Step 12: ", "{'generate/avg_num_tokens': '100.5000',", "Step 3: add the apples")
        + skyrl_lines(" 'timing/policy_train': '200.0000',", " 'timing/step': '286.0500'}")
    )
    assert (steps.format, steps.number.tolist(), steps.seconds.tolist()) == ("skyrl-console", [12], [286.05])
    assert steps.load.tolist() == [100.5]


OLD_TIMERS = "time (ms) | forward-compute: 500.00 | backward-compute: 1200.00 | optimizer-inner-step: 9.00\n"
NEW_TIMERS = (
    "(min, max) time across ranks (ms):\n    forward-backward ......: (1800.00, 1900.00)\n"
    "    forward-compute .......: (400.00, 500.00)\n    backward-compute ......: (1100.00, 1200.00)\n"
)


@pytest.mark.parametrize("timers", [OLD_TIMERS, NEW_TIMERS])
def test_megatron_logs_the_mean_of_an_interval(read, timers):
    steps = read("using world size: 16, data-parallel size: 2\n" + megatron_log([9, 2, 2], 10, lambda _: timers))
    assert (steps.format, steps.number.tolist(), steps.run_s, steps.gpus) == ("megatron", [10, 20, 30], 130, 16)
    assert listed(steps.phases) == {"forward-compute": [0.5] * 3, "backward-compute": [1.2] * 3}


def test_megatron_validation_is_no_stall(diagnosed):
    seconds = [5 if number % 10 == 1 else 2 + number % 3 / 100 for number in range(1, 81)]
    assert diagnosed(megatron_log(seconds))["findings"][0]["period"] == 10
    log = megatron_log(seconds, after=lambda n: f" validation loss at iteration {n} | lm loss: 2 |\n" * (n % 10 == 0))
    assert diagnosed(log)["verdict"] == "healthy"


def test_megatron_times_of_each_rank_name_the_straggler(diagnosed):
    ranks = "".join(f"     rank {rank:2}: {1800 if rank == 2 else 1200}.00\n" for rank in range(4))
    log = megatron_log([2] * 8, after=lambda _: f"times across ranks (ms):\n  backward-compute:\n{ranks}")
    (finding,) = diagnosed(log)["findings"]
    assert (finding["kind"], finding["rank"], finding["phase"]) == ("straggler", 2, "backward-compute")


def deepspeed(second, message):
    return (
        f"[{datetime(2024, 2, 28, 23, 59) + timedelta(seconds=second)},250] [INFO] [logging.py:96:log_dist] {message}\n"
    )


def test_deepspeed_timestamps_show_time_that_its_timers_miss(diagnosed):
    lines = (
        "[Rank 0] time (ms) | optimizer_step: 900.00",
        "[Rank 0] time (ms) | fwd_microstep: 9000.00 | bwd_microstep: 22000.00 | step_microstep: 2000.00",
        "[Rank 0] time (ms) | fwd: 9000.00 | bwd: 22000.00 | bwd_inner: 21900.00 | step: 2000.00",
    )
    result = diagnosed("".join(deepspeed(55 * step, line) for step in range(6) for line in lines))
    assert (result["format"], result["timed_steps"], result["median_step_s"]) == ("deepspeed-timers", 6, 55)
    (finding,) = result["findings"]
    assert (finding["kind"], finding["fault"], finding["evidence"]["untimed_s"]) == ("untimed", True, 22)


def test_deepspeed_timers_without_timestamps_are_added_up(read):
    line = "[Rank 0] time (ms) | fwd: 1000.00 | bwd: 2000.00 | step: 500.00\n"
    steps = read(line * 2 + line[:-5])
    assert (steps.seconds[:2].tolist(), steps.timed, steps.unused_lines) == ([3.5, 3.5], 2, 1)


def test_deepspeed_throughput_lines_are_timed_by_their_timestamps(read):
    line = "epoch=0/micro_step={0}/global_step={0}, RunningAvgSamplesPerSec=9.1, CurrSamplesPerSec=9.2, "
    line += "MemAllocated=4.0GB, MaxMemAllocated=22.5GB"
    steps = read(
        deepspeed(0, "[Rank 0] step=0, skipped=0, lr=[5e-05]")
        + deepspeed(0, "[Rank 0] DeepSpeed info: version=0.16.2")
        + "".join(deepspeed(second, line.format(step)) for step, second in ((10, 30), (20, 50), (30, 70)))
        + "***** Evaluating perplexity, Epoch 1/2 *****\n"
        + deepspeed(170, line.format(40))
    )
    assert (steps.format, steps.seconds[1:].tolist(), steps.restarts) == ("deepspeed-throughput", [2, 2, 10], 0)
    assert (steps.number[steps.steady].tolist(), steps.memory["device_peak"][0]) == ([20, 30], 22.5 * GIB)


@pytest.mark.parametrize("between", ["\r", "\n", ""])
def test_nemo_prints_each_step_several_times(read, between):
    bar = (
        "Epoch 0:   0%| | {}/125000 [00:26<91:25:38, 0.38it/s, v_num=0, global_step={}.000, train_step_timing in s={}]"
    )
    shown = [(1, 0, 5.72), (2, 0, 5.72), (2, 1, 2.26), (3, 1, 2.26), (3, 2, 2.27)]
    steps = read(between.join(bar.format(*state) for state in shown) + "a warning glued on")
    assert (steps.format, steps.seconds.tolist()) == ("nemo", [5.72, 2.26, 2.27])


def test_nemo_without_a_progress_bar(read):
    line = "Training epoch 0, iteration {0}/9 | global_batch_size: 8 | global_step: {0} | train_step_timing in s: {1}\n"
    assert read(line.format(0, 7.1) + line.format(1, 2.5)).seconds.tolist() == [7.1, 2.5]


CHART = (
    '"Step","a - b - timing_s/step","a - b - timing_s/step__MIN","c - timing_s/step","c - timing_s/step__MAX"\n'
    '"1","1200.5","1","30","99"\n"2","","","31","99"\n"3","1300.25","1","32","99"\n'
)


def test_a_chart_of_several_runs_gives_the_longest_or_the_one_named(read, refused):
    steps = read(CHART)
    assert (steps.format, steps.seconds.tolist(), "'a - b'" in steps.notes[0]) == ("wandb-csv", [30, 31, 32], True)
    assert read(CHART, run="a - b").seconds.tolist() == [1200.5, 1300.25]
    assert "only 'a - b', 'c'" in refused("diagnose", "log", "--run", "d")


@pytest.mark.parametrize(
    "text",
    [
        ",_step,timing_s/step\n0,1,1200.5\n1,2,1300.25\n",
        "\ufeffStep;r - timing_s/step\r\n1;1200,5\r\n2;1300,25\r\n;\r\n",
        "sep=;\nStep;r - timing_s/step\n1;1.200,50\n2;1.300,25\n",
        'My run,\n\nStep,timing_s/step\n1,"1,200.50"\n2,"1,300.25"\n',
        "Step,timing_s/step\n1,\uff11200\uff0e5\n2,1300.25\n",
        "Step;lr 1, 2 - timing_s/step;lr 1, 2 - loss\n1;1200,5;0,5\n2;1300,25;0,25\n",
        "Step,a|b - timing_s/step,note\n1,1200.5,x|y\n2,1300.25,z|w\n",
        "Step,a;b - timing_s/step\n1,1200.5\n2,1300.25\n",
        "Step;timing_s/step;note\n1;1200,5\n2;1300,25;a, b, c;d\n",
        "Step,timing_s/step,note\n1,1200.5,it's 'fine'; really\n2,1300.25\n",
        "Step|timing_s/step\n1|1200,5\n2|1300,25\n",
        "Step\ttiming_s/step\n2\t1.30025E+03\n1\t1200.5\n",
    ],
)
def test_csv_from_a_spreadsheet(read, text):
    steps = read(text)
    assert (steps.number.tolist(), steps.seconds.tolist(), steps.restarts) == ([1, 2], [1200.5, 1300.25], 0)


def calls_made_by(function):
    calls = []
    sys.setprofile(lambda _frame, event, _argument: event == "call" and calls.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_csv_of_many_runs_and_short_rows_costs_what_its_bytes_do(read):
    def ragged(count):
        header = ",".join(f"run{index} - timing_s/step" for index in range(count))
        return f"Step,{header}\n" + "".join(f"{step},5\n" for step in range(count)) + "7\n"

    steps = read(ragged(400))
    assert (len(steps), steps.unused_lines) == (400, 1)
    assert calls_made_by(lambda: read(ragged(400))) < 5 * calls_made_by(lambda: read(ragged(100)))


def test_a_sampled_export_cannot_rule_out_a_stall(diagnosed):
    rows = [(n, row) for n, row in enumerate(Simulated(steps=300).metrics()) if n * n % 7 in (1, 4)]
    names = ("timing_s/update_actor", "perf/total_num_tokens")
    text = "".join(f"{n},{row[names[0]]},{row[names[1]]}\n" for n, row in rows)
    result = diagnosed(f"Step,{','.join(names)}\n{text}")
    assert (result["verdict"], result["cannot_tell"][0]["kind"]) == ("cannot_tell", "periodic_stall")


def write_events(folder, name, scalars, **options):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder / "new") as writer:
        writer.add_text("config", "not a number")
        for tag, value, step in scalars:
            writer.add_scalar(tag, value, step, **options)
    return next((folder / "new").iterdir()).rename(folder / f"events.out.tfevents.{name}")


@pytest.mark.parametrize("options", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_tensorboard_has_a_file_for_each_start(tmp_path, options):
    write_events(tmp_path, "1", [("timing_s/step", 10.5, step) for step in range(1, 301)], **options)
    last = write_events(tmp_path, "2", [("timing_s/step", 12, step) for step in range(299, 303)], **options)
    last.write_bytes(last.read_bytes()[:-9])
    steps = read_steps(tmp_path)
    assert (steps.format, steps.seconds.tolist()) == ("tensorboard", [10.5] * 298 + [12] * 3)
    assert (steps.restarts, steps.unused_lines) == (1, 1)


def test_pretraining_needs_no_token_counts_in_tensorboard(tmp_path, diagnosed):
    file = write_events(tmp_path, "1", [("train_step_timing in s", 2 + n % 3 / 100, n) for n in range(50)])
    assert diagnosed(file)["verdict"] == "healthy"
    file.write_bytes(file.read_bytes() + struct.pack("<Q", 1 << 60) + bytes(99))
    assert diagnosed(file)["timed_steps"] == 50


def test_compressed_tensorboard_events_read_the_same(tmp_path, diagnosed):
    events = write_events(tmp_path, "1", [("timing_s/step", 2, step) for step in range(5)]).read_bytes()
    assert diagnosed(events)["timed_steps"] == 5
    assert diagnosed(gzip.compress(events)) == diagnosed(events)


def test_events_without_their_loader_say_what_to_install(tmp_path, refused, monkeypatch):
    (tmp_path / "events").write_bytes(struct.pack("<Q", 24) + bytes(15) + b"brain.Event:2")
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    assert "pip install tensorboard" in refused("diagnose", "events")


def test_a_folder_of_several_tensorboard_runs_asks_for_one(tmp_path, refused):
    for name in "ab":
        write_events(tmp_path / name, "1", [("timing_s/step", 1, 1)])
    assert "several TensorBoard runs" in refused("diagnose", tmp_path)


@pytest.mark.parametrize(("step_s", "kinds"), [(150, ["untimed"]), (91, [])])
def test_the_twins_of_a_charts_columns_are_no_phases(diagnosed, step_s, kinds):
    timers = {"step": step_s, "gen": 50, "old_log_prob": 10, "update_actor": 30}
    header = [f"calm-sea-2 - timing_s/{name}{twin}" for name in timers for twin in ("", "__MIN", "__MAX")]
    cells = ",".join(str(seconds) for seconds in timers.values() for _ in range(3))
    result = diagnosed(",".join(["Step", *header]) + "\n" + "".join(f"{step},{cells}\n" for step in range(1, 9)))
    assert set(result["breakdown"]) == {"gen", "old_log_prob", "update_actor", "other"}
    assert [finding["kind"] for finding in result["findings"]] == kinds
