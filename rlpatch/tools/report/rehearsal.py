"""Print what a rehearsal or the demo found: the answer, then what to do, then the detail."""

import contextlib
import itertools
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console

from rlpatch.core.messages import tell
from rlpatch.tools.report.terminal import console, patch_table, plain, table

Result = dict[str, Any]  # the contents of result.json
LONGEST_VALUE = 60


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], object]]:
    """Yield a function that shows progress on standard error: in one line on a terminal, and line by line elsewhere."""
    if sys.stderr and sys.stderr.isatty():
        with Console(stderr=True).status("") as status:
            yield status.update
        return
    shown: set[str] = set()

    def show(text: str) -> None:
        if text not in shown:
            shown.add(text)
            tell(text)

    yield show


def show_rehearsal(result: Result) -> None:
    """Print the verdict and the next step, then the tables, with the most important first."""
    findings = (_answer(result), _resume(result), _engine(result), _work(result))
    _print_paragraphs("\n".join(filter(None, findings)), _next_step(result))
    out = console()
    if result["metrics"]:
        values = ((name, *map(_shortened, pair)) for name, pair in result["metrics"].items())
        out.print(table("Metrics that differ, at the first step that they do", ("metric", "stock", "patched"), values))
    if result["left_out"]:
        out.print(table("Not rehearsed", ("what",), ((what,) for what in result["left_out"])))
    if result["patches"]:
        out.print(patch_table(result["patches"]))
    if result["changed"]:
        changes = ((key, *map(_shortened, pair)) for key, pair in result["changed"].items())
        out.print(table("Settings that were changed to fit this machine's CPU", ("setting", "from", "to"), changes))


def show_demo(result: Result, folder: Path, page: Path) -> None:
    """Print the result of a demo whose two runs were equal, with the time of each step."""
    stock, patched = (result["training_seconds"][run] for run in ("stock", "patched"))
    speed = _speed(stock, patched)
    where = shlex.quote(str(folder))
    _print_paragraphs(
        f"With rlpatch, the job had the same gradients and metrics as without it (stock).\n{speed}",
        f"Try your own launch:      rlpatch rehearse train.sh\n"
        f"See what each patch did:  rlpatch status {where}\n"
        f"Compare the two runs:     open {page}",
    )
    steps = zip(itertools.count(1), map("{:.2f}".format, stock), map("{:.2f}".format, patched))
    title = "Seconds in the log-prob passes and the update"
    console().print(table(title, ("step", "stock", "with rlpatch"), steps, numbers=True))
    print("In step 1 rlpatch also checks itself against stock, which a job pays for once.")
    print(f"{_gap(result)}\n\nThe gradients and the metrics were the same.\n{speed}")


def _speed(stock: list[float], patched: list[float]) -> str:
    """Return a sentence that compares the two runs' times, leaving out the first step."""
    if len(stock) < 2:
        return "One step says nothing of speed: use --steps 2 or more."
    before, after = fmean(stock[1:]), fmean(patched[1:])
    change = f"{before / after:.1f} times as fast" if after < before else "no faster"
    return (
        f"After step 1, the log-prob passes and the update took {before:.2f} s a step in stock, "
        f"and {after:.2f} s with rlpatch: {change}."
    )


def _print_paragraphs(*paragraphs: str) -> None:
    out = console()
    for paragraph in paragraphs:
        for line in (*paragraph.splitlines(), ""):
            out.print(plain(line), soft_wrap=True)


def _shortened(value: object) -> str:
    """Return the value as text. A long one keeps its end, which for a path says most."""
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= LONGEST_VALUE else f"...{text[3 - LONGEST_VALUE :]}"


def failed_patches(result: Result) -> list[str]:
    """Return the names of the patches that raised an error in the patched run."""
    return [name for name, outcome in result["patches"].items() if outcome["state"] == "failed"]


def resume_has_failed(result: Result) -> bool:
    """Return whether the job was restarted from its checkpoint, and did not go on as the unbroken run did."""
    return bool(result["resume"]) and result["resume"]["verdict"] in ("differs", "fails")


def engine_has_failed(result: Result) -> bool:
    """Return whether the patched job's real rollout engine failed, or did not have the trainer's probabilities."""
    return bool(result["engine"]) and result["engine"]["verdict"] in ("differs", "fails")


def engine_differs(result: Result, run: str) -> bool:
    """Return whether the engine's probabilities were not the trainer's in this run, "stock" or "patched"."""
    return any(gap is None or gap > result["engine"]["tolerance"] for gap in result["engine"]["gaps"][run])


def _engine(result: Result) -> str:
    if not (engine := result["engine"]):
        return ""
    name = {"vllm": "vLLM", "sglang": "SGLang"}[engine["name"]]
    if engine["verdict"] == "fails":
        return f"THE PATCHED JOB FAILS on its own batches from {name}: {engine['error']}"
    if engine["verdict"] == "not_run":
        return f"{name}'s probabilities were not compared with the trainer's, since there is no old log-prob pass."
    stock, patched = (
        "NaN" if None in gaps else f"{max(gaps, default=0):.1e}"
        for gaps in map(engine["gaps"].get, ("stock", "patched"))
    )
    outcome = "DOES NOT HAVE" if engine["verdict"] == "differs" else "has"
    return (
        f"{name} {outcome} the trainer's probabilities after each weight sync: they differ by at most {patched} "
        f"with rlpatch, and {stock} without. Up to {engine['tolerance']:.0e} counts as rounding."
    )


def _work(result: Result) -> str:
    """Return a sentence on the arithmetic and the memory of the last step. In the first, rlpatch checks itself."""
    stock, patched = (result["flops"].get(run, ()) for run in ("stock", "patched"))
    if result["verdict"] != "equal" or min(len(stock), len(patched)) < 2:
        return ""
    peak, device = (
        size / result["peak_bytes"]["stock"] for size in (result["peak_bytes"]["patched"], result["device_bytes"])
    )
    return (
        f"The last step's passes did {patched[-1] / stock[-1]:.0%} of stock's arithmetic. The memory peaked at "
        f"{peak:.2f} times stock's, on a device that holds {device:,.2f} times that (--headroom)."
    )


def _resume(result: Result) -> str:
    if not (resume := result["resume"]):
        return ""
    if resume["verdict"] == "not_run":
        return f"A resume was not tried: {resume['reason']}."
    outcome = "THE JOB DOES NOT RESUME" if resume_has_failed(result) else "The job resumes"
    return f"{outcome} from its checkpoint of step {resume['step']}: {resume['reason'].rstrip('.')}."


def _gap(result: Result) -> str:
    return (
        f"In {result['optimizer_steps']} optimizer steps, the gradients differed by at most {result['gap']:.1e} of "
        f"the step's largest gradient. Up to {result['tolerance']:.0e} counts as rounding."
    )


def _answer(result: Result) -> str:
    verdict, error = result["verdict"], result["error"]
    if verdict == "stock_fails":
        return f"The launch does not train here, even without rlpatch.\n{error}"
    if verdict == "patched_fails":
        return f"The launch trains without rlpatch, and fails with it.\n{error}"
    if result["gap"] is None:
        return f"THE GRADIENTS DIFFER: {error or 'some are missing, or not finite'}."
    if verdict == "equal":
        failed = ", ".join(failed_patches(result))
        exception = f", but these patches failed: {failed}" if failed else ""
        return f"The gradients and the metrics are equal with and without rlpatch{exception}.\n{_gap(result)}"
    if result["gap"] <= result["tolerance"]:
        return f"THE METRICS DIFFER with rlpatch, though the gradients are equal.\n{_gap(result)}"
    return f"THE GRADIENTS DIFFER with rlpatch, most in {result['parameter']}.\n{_gap(result)}"


def _next_step(result: Result) -> str:
    verdict, log = result["verdict"], f"The log is {result['log']}"
    if verdict == "stock_fails":
        return (
            f"Correct the launch, and rehearse again. If the error is about a GPU, use `rlpatch verify` there.\n{log}"
        )
    if failed_patches(result):
        switches = " ".join(f"RLPATCH_{name.upper()}=0" for name in failed_patches(result))
        return f"Report this as a bug in rlpatch, and set {switches} until it is fixed.\n{log}"
    if result["corrects"]:
        return f"Train with rlpatch: the fault is in the stock trainer. {result['corrects']}"
    if resume_has_failed(result):
        return (
            "A restart would lose training. See what `rlpatch check` says of the checkpoint settings, and leave the "
            f"`checkpoint` patch on.\nThe log is {result['resume']['log'] or result['log']}"
        )
    if engine_has_failed(result):
        advice = (
            "So would stock. Leave the `overlap` patch on. If they differ from the first step, the trainer and the "
            "engine build different models: check that your bridge suits your version of transformers"
        )
        advice = advice if engine_differs(result, "stock") else "Report this as a bug in rlpatch"
        return f"The job would train on another policy's samples. {advice}.\nThe log is {result['engine']['log']}"
    if verdict == "equal":
        return "Next, check one batch on your GPUs: rlpatch verify -- YOUR COMMAND"
    return (
        "Do not train this launch with rlpatch yet. Remove any `force`, `skip.sample` or `skip.reference` flag, and "
        f"rehearse again. If you set none, report this as a bug in rlpatch.\n{log}"
    )
