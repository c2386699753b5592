"""Seeded runs with known faults, as a verl log or as a record. The benchmarks use these too."""

import json
import pprint
from dataclasses import dataclass

import numpy as np

GIB = 1 << 30


def wander(random, count, deviation, rho):
    """Return AR(1) noise with this standard deviation and lag-1 autocorrelation."""
    values = random.normal(size=count)
    for index in range(1, count):
        values[index] = rho * values[index - 1] + (1 - rho**2) ** 0.5 * values[index]
    return deviation * values


@dataclass
class Simulated:
    """A run in which each phase has a fixed cost, a cost per token, one for attention, and correlated noise."""

    seed: int = 0
    steps: int = 100
    noise: float = 0.02
    rho: float = 0.5  # the noise's lag-1 autocorrelation
    lengths: float = 1.0  # how many times longer responses are at the end
    creep: float = 0.0  # of update_actor, over the run
    period: int = 0
    stall: float = 0.2  # of a step
    pauses: bool = True  # validation every 5 steps and a checkpoint every 20, inside the step's time

    def metrics(self):
        """Yield each step's metrics, under verl's names."""
        random, count = np.random.default_rng(self.seed), self.steps
        progress = np.linspace(0, 1, count)
        response = 800 * (1 + (self.lengths - 1) * progress) * np.exp(wander(random, count, 0.06, 0.3))
        size = (response + 200) / 1000

        def phase(seconds, noise):
            model = 0.15 + 0.75 * size + 0.1 * size**2
            return seconds * model * np.exp(wander(random, count, noise, self.rho))

        timers = {"gen": phase(60, 2 * self.noise), "old_log_prob": phase(25, self.noise)}
        timers["update_actor"] = phase(90, self.noise) * (1 + self.creep * progress)
        if self.period:
            stalls = np.arange(count) % self.period == random.integers(self.period)
            timers["update_actor"] += stalls * self.stall * sum(timers.values())
        timers["update_actor"][0] *= 1.5
        for index in range(count):
            row = {f"timing_s/{name}": float(column[index]) for name, column in timers.items()}
            if self.pauses and index % 5 == 4:
                row["timing_s/testing"] = 40.0
            if self.pauses and index % 20 == 19:
                row["timing_s/save_checkpoint"] = 150.0
            row["timing_s/step"] = sum(row.values()) + 0.3
            tokens = round(size[index] * 1_024_000)
            row |= {"response_length/mean": float(response[index]), "perf/total_num_tokens": tokens}
            yield row | {"perf/throughput": tokens / row["timing_s/step"] / 8}


def verl_log(metrics, first=1, pid=7):
    """Return the lines that verl's console logger prints for these steps."""
    prefix = f"\x1b[36m(TaskRunner pid={pid})\x1b[0m"
    return "".join(
        f"{prefix} step:{number} - {' - '.join(f'{name}:{value}' for name, value in row.items())}\n"
        for number, row in enumerate(metrics, first)
    )


def skyrl_lines(*messages, at="2026-05-11 08:00:00"):
    """Return these messages as SkyRL's driver logs them. A pair is a timer's name and its seconds."""
    prefix = f"\x1b[36m(skyrl_entrypoint pid=1)\x1b[0m {at}.250 | INFO     | skyrl.train.trainer:train:1 - "
    lines = (
        message if isinstance(message, str) else "Finished: '{}', time cost: {:.2f}s".format(*message)
        for message in messages
    )
    return "".join(f"{prefix}\x1b[1m{line}\x1b[0m\n" for line in lines)


def skyrl_console(metrics, first=1):
    """Return the dicts that SkyRL's console logger prints for these steps."""
    return "".join(
        skyrl_lines(f"Step {number}: ") + pprint.pformat({name: f"{value:.4f}" for name, value in row.items()}) + "\n"
        for number, row in enumerate(metrics, first)
    )


def rank_rows(name, began, work, longest, tokens=4096, gc=0.0, memory=None):
    """Yield one rank's record lines for a step: log-probs, an update that waits for the slowest rank, a weight sync."""
    wait = longest - work - gc
    update = {"forward": 0.25 * work + gc, "backward": 0.55 * work, "grad_sync": wait + 0.01}
    calls = [
        {"phases": {"log_prob": 0.2 * work}, "counts": {"log_prob_tokens": tokens}},
        {"phases": update, "wait": {"grad_sync": wait + 0.01}, "counts": {"tokens": tokens}, "timers": {"gc": gc}},
        {"phases": {"weight_sync": 0.02}},
    ]
    for call in calls:
        ended = began + sum(call["phases"].values())
        yield {"kind": "work", "process": name, "began": began, "ended": ended, "memory": memory or {}, **call}
        began = ended


def process_row(rank, ranks, stages=1, patches=None):
    position = {"dp": rank % (ranks // stages), "tp": 0, "pp": rank // (ranks // stages)}
    row = {"kind": "process", "process": f"r{rank}", "role": "actor", "rank": rank, "host": f"node-{rank // 8}"}
    return row | {"position": position, "patches": patches or {"timing": {"state": "applied", "calls": 9}}}


def record_rows(steps=40, ranks=4, stages=1, change=None, patches=None, seed=0, name="run-1-simulated"):
    """Yield a run record's lines.

    `change(step, rank)` may give a rank's `slower`, `tokens`, `gc`, `memory` and `events`.
    """
    random, now = np.random.default_rng(seed), 1.7e9
    yield {"kind": "run", "format": 1, "run": name, "began": now}
    yield from (process_row(rank, ranks, stages, patches) for rank in range(ranks))
    yield {"kind": "process", "process": "driver", "role": "driver", "host": "node-0"}
    for step in range(1, steps + 1):
        changes = [(change and change(step, rank)) or {} for rank in range(ranks)]
        tokens = [changed.get("tokens", 4096) for changed in changes]
        work = [
            10 * n / 4096 * changed.get("slower", 1) * random.normal(1, 0.01)
            for n, changed in zip(tokens, changes, strict=True)
        ]
        longest = max(seconds + changed.get("gc", 0) for seconds, changed in zip(work, changes, strict=True))
        for rank, changed in enumerate(changes):
            memory = {"host": 8 * GIB, "device_allocated": 20 * GIB} | changed.get("memory", {})
            yield from rank_rows(f"r{rank}", now + 5, work[rank], longest, tokens[rank], changed.get("gc", 0.0), memory)
            for event in changed.get("events", ()):
                times = {"began": now + 6, "ended": now + 6 + changed.get("gc", 1)}
                yield {"kind": "event", "process": f"r{rank}", **times, **event}
        phases = {"rollout": 5.0, "old_log_prob": 0.2 * max(work), "update_actor": longest - 0.2 * max(work)}
        span = {"began": now, "ended": now + 5.1 + longest, "seconds": 5.1 + longest}
        yield {"kind": "step", "process": "driver", "step": step, **span, "phases": phases}
        now = span["ended"]


def logged_rows(steps, metrics=lambda number: {}, phases=lambda number: {}, counts=()):
    """Yield a record's lines, with more of the trainer's metrics and timers in each step, and more counts of ranks."""
    for row in record_rows(steps):
        if row["kind"] == "step":
            timers = row["phases"] | phases(row["step"])
            row.update(metrics=metrics(row["step"]), phases=timers, seconds=sum(timers.values()))
        elif "tokens" in row.get("counts", ()):
            row["counts"].update(counts)
        yield row


def write_record(path, rows):
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def record(*arguments, **options):
    """Return the text of a run record, from the arguments of `record_rows`."""
    return "".join(json.dumps(row) + "\n" for row in record_rows(*arguments, **options))


def megatron_log(seconds, every=1, after=lambda number: ""):
    """Return Megatron-LM's lines for steps of these times. `after(number)` gives the text after each."""
    return "".join(
        f" [2026-01-05 10:00:00] iteration {number:8}/   90000 | consumed samples: {64 * number:12} | elapsed time per "
        f"iteration (ms): {1e3 * step_s:.1f} | learning rate: 1.0E-04 | global batch size:    64 | lm loss: 2.5E+00 |\n"
        + after(number)
        for number, step_s in zip(range(every, 1 << 30, every), seconds, strict=False)
    )
