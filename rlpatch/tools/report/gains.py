"""What `verify` found, what was saved, and how two runs compare, in words for the terminal and the page."""

from typing import Any

from rlpatch.tools.diagnose.comparison import LAST_STEPS
from rlpatch.tools.report.findings import span
from rlpatch.tools.report.terminal import console, plain, table

Plain = dict[str, Any]
LEARNING = {"reward": "Reward", "loss": "Loss", "grad_norm": "Gradient norm", "entropy": "Entropy"}
LEARNING_TITLE = f"Mean of the last {LAST_STEPS} common steps"
SAVED_COLUMNS = ("patch", "time", "GPU-hours", "basis")
OWN_COSTS = {"rlpatch": "rlpatch's own planning", "verify": "verify's trials"}


def signed(seconds: float) -> str:
    return f"-{span(-seconds)}" if seconds < 0 else span(seconds)


def verify_text(found: Plain) -> str:
    if None in (found["gap"], found["noise"]):
        return "verify has not run."
    text = f"verify: {found['verdict'].replace('_', ' ')}. Stock and patched are {found['gap']:.1e} apart"
    text += f", where rounding alone gives {found['noise']:.1e}."
    if None not in (found["stock_s"], found["patched_s"]):
        stock, patched = span(found["stock_s"]), span(found["patched_s"])
        text += f" An optimizer step's passes took {stock} in stock, and {patched} patched."
    return text + (f" It turned off {', '.join(found['patches'])}." if found["patches"] else "")


def saved_rows(saved: dict[str, Plain]) -> list[tuple[str, ...]]:
    whole: Plain = {key: sum(each[key] for each in saved.values()) for key in ("seconds", "gpu_hours")}
    whole["basis"] = "estimated"
    return [
        (OWN_COSTS.get(name, name), signed(each["seconds"]), f"{each['gpu_hours']:,.2f}", each["basis"])
        for name, each in (saved | {"in all": whole} if saved else {}).items()
    ]


def saving_text(comparison: Plain, names: list[str]) -> str:
    if (saved := comparison["saved"]) is None:
        return f"No saving is given: {comparison['declined']}."
    verb = "saved" if saved["seconds"] >= 0 else "lost"
    text = f"Over {comparison['steps']:,} steps, {names[1]} {verb} {span(abs(saved['seconds']))} against {names[0]}"
    text += f" ({abs(saved['share']):.1%}" + (
        f", {abs(saved['gpu_hours']):,.1f} GPU-hours)" if saved["gpu_hours"] else ")"
    )
    text += f". With 95% confidence the saving is between {signed(saved['low_s'])} and {signed(saved['high_s'])}"
    text += ", so it may be chance." if saved["low_s"] < 0 < saved["high_s"] else "."
    if abs(change := comparison["token_change"] or 0) > 0.03:
        text += (
            f" It had {abs(change):.0%} {'more' if change > 0 else 'fewer'} tokens, which is part of the difference."
        )
    return text


def learning_rows(comparison: Plain) -> list[tuple[str, ...]]:
    return [
        (LEARNING[name], *("not finite" if mean is None else f"{mean:.4g}" for mean in means))
        for name, means in comparison["learning"].items()
    ]


def show_gains(status: Plain) -> None:
    out = console()
    if status["saved"]:
        out.print(table("Saved", SAVED_COLUMNS, saved_rows(status["saved"]), numbers=True))
    out.print(plain(verify_text(status["verify"])), soft_wrap=True)


def show_comparison(comparison: Plain, names: list[str]) -> None:
    out = console()
    out.print(plain(saving_text(comparison, names)), soft_wrap=True, end="\n\n")
    if comparison["learning"]:
        out.print(table(LEARNING_TITLE, ("", *names), learning_rows(comparison), numbers=True))
