"""What `verify` found, what was saved, and how two runs compare, in words for the terminal and the page."""

import math
from typing import Any

from rlpatch.tools.diagnose.comparison import LAST_STEPS
from rlpatch.tools.diagnose.finding import span
from rlpatch.tools.report.findings import counted
from rlpatch.tools.report.terminal import console, plain, table

Plain = dict[str, Any]
LEARNING = {"reward": "Reward", "loss": "Loss", "grad_norm": "Gradient norm", "entropy": "Entropy"}
LEARNING_TITLE = f"Mean of the last {LAST_STEPS} common steps"
SAVED_TITLE = "Time saved over all steps (costs are negative)"
SAVED_COLUMNS = ("patch", "time", "GPU-hours", "basis", "what it is")
COST_LABELS = {"rlpatch": "rlpatch's own planning", "verify": "verify's trials"}
MEANINGS = {
    "skip": "backward and old log-prob passes that were left out",
    "prefix": "shared prompt tokens that were computed only once",
    "recompute": "layers that were kept in free memory, and not recomputed",
    "pack": "fewer micro-batches, each of which has a fixed cost",
    "balance": "less waiting for the slowest data-parallel rank",
    "rlpatch": "planning micro-batches and exchanging samples, in every step",
    "verify": "extra passes on the batches that it checks: by default, only the first",
}
NOTABLE_TOKEN_CHANGE = 0.03


def signed(seconds: float) -> str:
    """Format a duration that may be negative."""
    return f"-{span(-seconds)}" if seconds < 0 else span(seconds)


def verify_text(verify: Plain) -> str:
    """Return `verify`'s verdict in words, with its figures and the patches that it turned off."""
    if None in (verify["gap"], verify["noise"]):
        return "verify has not run."
    text = f"verify: {verify['verdict'].replace('_', ' ')}. The patched result is {verify['gap']:.1e} from stock's"
    text += f", as a fraction of its size. Rounding alone moves it by {verify['noise']:.1e}."
    if None not in (verify["stock_s"], verify["patched_s"]):
        stock, patched = span(verify["stock_s"]), span(verify["patched_s"])
        text += f" Timed once, an optimizer step's passes took {stock} in stock, and {patched} patched."
    if verify["patches"]:
        text += f" It turned off {', '.join(verify['patches'])}."
    return text


def saved_text(saved: dict[str, Plain], steps: int) -> str:
    """Return the saving per step in words, or "" if there is none to tell.

    `verify`'s cost is told apart, since it does not recur: in a short run it would hide what every step gains.
    """
    recurring = [figures["seconds"] for name, figures in saved.items() if name != "verify"]
    per_step = sum(recurring) / max(steps, 1)
    sentences = []
    if per_step > 0:
        sentences.append(f"The patches saved an estimated {span(per_step)} a step, after their own planning.")
    elif per_step < 0:
        sentences.append(f"Planning cost an estimated {span(-per_step)} a step more than the patches saved.")
    if "verify" in saved:
        cost = -saved["verify"]["seconds"]
        repaid = f", which {counted(math.ceil(cost / per_step), 'such step')} will repay" if per_step > 0 else ""
        if cost <= sum(recurring):
            repaid = ", which is already repaid"
        sentences.append(f"Checking with verify took {span(cost)}{repaid}.")
    return " ".join(sentences)


def saved_rows(saved: dict[str, Plain]) -> list[tuple[str, ...]]:
    """Return a table row under `SAVED_COLUMNS` for each saving and cost, and one for their sum."""

    def row(label: str, figures: Plain, meaning: str) -> tuple[str, ...]:
        return label, signed(figures["seconds"]), f"{figures['gpu_hours']:,.2f}", figures["basis"], meaning

    rows = [row(COST_LABELS.get(name, name), figures, MEANINGS.get(name, "")) for name, figures in saved.items()]
    total = {key: sum(figures[key] for figures in saved.values()) for key in ("seconds", "gpu_hours")}
    meaning = "savings minus costs so far"
    if "verify" in saved and saved["verify"]["seconds"] < total["seconds"] < 0:
        meaning += ": negative until the savings have repaid verify"
    return [*rows, row("in all", total | {"basis": "estimated"}, meaning)]


def saving_text(comparison: Plain, names: list[str]) -> str:
    """Return in words how much time the second run saved against the first, and how sure that is."""
    if (saved := comparison["saved"]) is None:
        return f"No saving is given: {comparison['declined']}."
    verb = "saved" if saved["seconds"] >= 0 else "lost"
    size = f"{abs(saved['share']):.1%} of the time"
    if saved["gpu_hours"]:
        size += f", {abs(saved['gpu_hours']):,.1f} GPU-hours"
    text = f"Over {comparison['steps']:,} steps, {names[1]} {verb} {span(abs(saved['seconds']))} against {names[0]}"
    text += f" ({size}). With 95% confidence the saving is between {signed(saved['low_s'])}"
    text += f" and {signed(saved['high_s'])}"
    text += ", so it may be chance." if saved["low_s"] < 0 < saved["high_s"] else "."
    change = comparison["token_change"] or 0
    if abs(change) > NOTABLE_TOKEN_CHANGE:
        direction = "more" if change > 0 else "fewer"
        text += f" {names[1]} had {abs(change):.0%} {direction} tokens, which is part of the difference."
    return text


def learning_rows(comparison: Plain) -> list[tuple[str, ...]]:
    """Return a table row for each of the reward, loss, gradient norm and entropy, with both runs' recent means."""
    return [
        (LEARNING[name], *("not finite" if mean is None else f"{mean:.4g}" for mean in means))
        for name, means in comparison["learning"].items()
    ]


def show_gains(status: Plain) -> None:
    """Print the table of savings, and what `verify` found if it has run."""
    out = console()
    if status["saved"]:
        savings = table(SAVED_TITLE, SAVED_COLUMNS, saved_rows(status["saved"]), numbers=True)
        savings.columns[-1].justify = "left"
        out.print(savings)
    if status["verify"]["verdict"] != "not_run":
        out.print(plain(verify_text(status["verify"])), soft_wrap=True, end="\n\n")


def show_learning(comparison: Plain, names: list[str]) -> None:
    """Print what two runs learned side by side, if both logged it."""
    if comparison["learning"]:
        out = console()
        out.print()
        out.print(table(LEARNING_TITLE, ("", *names), learning_rows(comparison), numbers=True))
