"""Rehearse every Megatron example script of a trainer's repository, unedited.

Usage: sweep.py CHECKOUT [--dir D] [--only REGEX] [--jobs N] [--steps N] [--bf16] [--memory] [--again]
                [--headroom X] [--verify-alone]
       sweep.py --report [--dir D]

The scripts run on the trainer that is installed. Results are kept in D, so a sweep that is stopped goes on where it
was, and scripts that shrink to the same job are trained once. `--again` forgets those that were not equal.
`--memory` counts bytes and FLOPs, and `--headroom` is as in `rlpatch rehearse`. `--verify-alone` takes `verify`'s word
for the verdict, and runs stock only where the patched run fails.

    Checkout         Environment          Then, with --again
    verl v0.9.0      verl-0.9.0+vision    verl-0.9.0-bridge-0.5+vision
    verl v0.6.1      verl-0.6.1+vision
    SkyRL a9564572e  skyrl-0.5.0+vision   skyrl-0.4.0+vision

verl's scripts also need mbridge's commit 10cb17f on PYTHONPATH. All three take about two hours on one core.

Stock itself fails on some scripts: the trainer refuses their settings, the installed Megatron lacks their feature, or
upstream's code breaks on the shrunken job. Two are beyond a rehearsal: verl 0.6.1's one-step-off recipe reaches inside
vLLM, and all gradients of SkyRL's `full_ctx` are zero.

Peaks leave out `verify`'s trials, which are given apart. mbridge's export buffers of 3 GiB are nearly the whole peak of
the scripts that use them, and hide any small difference there.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import re
import shutil
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import sweep_models
from packaging.version import Version

from rlpatch.config.lookup import known
from rlpatch.config.model import read_model
from rlpatch.tools.check.files import check_file
from rlpatch.tools.check.forecast import forecast
from rlpatch.tools.check.readers.source import load
from rlpatch.tools.rehearsal.launch import host, runs
from rlpatch.tools.rehearsal.launch.plan import Plan
from rlpatch.tools.rehearsal.launch.reading import read_command
from rlpatch.tools.rehearsal.launch.result import patches_in, result_of

FOLDERS = ("examples", "recipe", "verl", "skyrl")
# These scripts cannot start with their defaults. They get the variables that they offer for that.
NEEDED = {
    "grpo_trainer/run_qwen3_235b_a22b_megatron.sh": {"NNODES": "16"},
    "grpo_trainer/run_qwen3_30b_a3b_megatron.sh": {"NNODES": "2", "INFER_BACKEND": "trtllm"},
}
KINDS = {
    "with several DP ranks": lambda job: job.dp > 1,
    "that remove padding": lambda job: job.packs_rows,
    "without a fused head": lambda job: not job.fused_head,
    "of any kind": lambda _: True,
}
# A status that matches shows that the patch has changed something. Being applied is not enough.
HAS_ACTED = {
    "balance": r"had (\S+) of the mean work, from (?!\1)",
    "overlap": r"^overlapping",
    "pack": r"\b(\d+) micro-batches that were set by \w+ ran as (?!\1\b)",
    "logits": r"^log-probs and entropy are computed",
    "skip": r"^it leaves out [^;]*(\((?!0\.0%)[\d.]+% of all|old log-prob pass)",
    "recompute": r"of the recomputation$",
    "prefix": r"^(?!0\.0%)[\d.]+% of the tokens|log-prob passes share their prefixes",
}
TARGETS = {
    ("balance",): ("with several DP ranks", 0.9),
    ("overlap",): ("with several DP ranks", 0.75),
    ("pack",): ("that remove padding", 0.75),
    ("autotune",): ("that remove padding", 0.75),
    ("logits",): ("without a fused head", 0.95),
    ("skip",): ("of any kind", 0),
    ("recompute",): ("of any kind", 0),
    ("prefix",): ("of any kind", 0),
    ("skip", "prefix"): ("of any kind", 0.8),
}


def variables(file):
    return {"DEVICE": "gpu"} | NEEDED.get(f"{file.parent.name}/{file.name}", {})  # some would ask the machine


def scripts_in(checkout):
    for file in sorted(file for folder in FOLDERS for file in (checkout / folder).rglob("*.sh")):
        if "megatron" in file.read_text(errors="replace").lower():
            for job in [verdict.job for verdict in check_file(load(file, variables(file)), {}).verdicts][-1:]:
                if job.launch.trainer in ("verl", "skyrl") and known(lambda job=job: job.megatron):
                    yield file, job.launch.trainer, job.model.name


def beside_the_installed_trainer(checkout, trainer, folder):
    """The checkout, with the installed package in place of its own. Some configs name that by a relative path."""
    folder.mkdir(parents=True)
    for name in ("examples", "recipe"):
        if (checkout / name).exists():
            (folder / name).symlink_to(checkout / name)
    (folder / trainer).symlink_to(importlib.util.find_spec(trainer).submodule_search_locations[0])
    return folder


def rehearse(server, file, model, folder, arguments):
    shutil.rmtree(folder, ignore_errors=True)
    command = read_command(file, variables(file), [])
    config = sweep_models.write([model.rpartition("/")[2], file.name], folder / "full-size")
    options = {"steps": arguments.steps, "bf16": arguments.bf16, "counts_memory": arguments.memory}
    options["headroom"] = arguments.headroom
    plan = Plan(command.trainer, command.arguments, str(folder), model=config, **options)
    trial = runs.run(server, command, replace(plan, only_shrink=True), lambda _: None)
    if trial.error:
        return result_of(command, [trial])
    twin = folder.parent / f"job-{trial.reported('shrunk')[0]['digest']}.json"
    if twin.exists():
        return json.loads(twin.read_text()) | {"seconds": {"stock": trial.seconds}, "repeats": True}
    shutil.rmtree(plan.own)
    result = verified(server, command, plan) if arguments.verify_alone else None
    result = result or result_of(command, runs.run_both(server, command, plan, lambda _: None))
    result["seconds"]["shrinking"] = trial.seconds
    if result["verdict"] == "equal":
        twin.write_text(json.dumps(result))
    return result


def verified(server, command, plan):
    """None if the job did not get as far as a verdict."""
    run = runs.run(server, command, replace(plan, patched=True), lambda _: None)
    runs.remove_bulk(plan)
    patches = patches_in(run)
    if run.error or patches["verify"]["state"] != "applied":
        shutil.rmtree(run.plan.own)
        return None
    verdict, _, figures = patches["verify"]["reason"].partition(": ")
    return {
        "verdict": verdict,
        "gap": float(re.search(r"are (\S+) apart", figures)[1]),
        "corrects": None,
        "patches": patches,
        "peak_bytes": {"stock": None},
        "seconds": {"patched": run.seconds},
    }


def forecast_of(file, trainer, model, folder):
    """What `rlpatch check` says of the script at its full size, on the release that it is trained with."""
    pins = {trainer: Version(importlib.metadata.version(trainer))}
    config = sweep_models.write([model.rpartition("/")[2], file.name], folder / "full-size")
    job = check_file(load(file, variables(file), []), pins, model=config and read_model(config)).verdicts[-1].job
    states = {name: decision.state.value for name, decision in forecast(job).items() if name != "verify"}
    return {"states": states, "is": [kind for kind, holds in KINDS.items() if known(lambda holds=holds: holds(job))]}


def work(queue, trainer, folder, arguments):
    with host.start(trainer, folder / f"server-{os.getpid()}", {}) as server:
        for file, model, name in iter(queue.get, None):
            result = rehearse(server, file, model, folder / name, arguments) | {"script": name}
            (folder / f"{name}.result.json").write_text(json.dumps(result))
            print(line(result), flush=True)
    shutil.rmtree(server.folder)


def flops_share(result):
    """The last step's FLOPs over stock's, or None if none were counted after the first step, which has `verify`."""
    stock, patched = (result.get("flops", {}).get(run) for run in ("stock", "patched"))
    return patched[-1] / stock[-1] if stock and len(patched or ()) > 1 else None


def line(result):
    detail = f"{result['gap']:.1e}" if result["gap"] is not None else " ".join(str(result["error"]).split())[:200]
    detail += f" FLOPs x{share:.2f}" if (share := flops_share(result)) else ""
    detail += f" {result['metrics']}"[:400] if result.get("metrics") else ""
    detail += f" {result['corrects']}" if result.get("corrects") else ""
    return f"{result['verdict']:13} {sum(result['seconds'].values()):4.0f} s  {result['script']}  {detail}"


def sweep(checkout, folder, arguments):
    context, began = multiprocessing.get_context("fork"), time.monotonic()
    queue, scripts = context.Queue(), list(scripts_in(checkout))
    os.chdir(beside_the_installed_trainer(checkout, scripts[0][1], folder / f"root-{os.getpid()}"))
    for file, trainer, model in scripts:
        name = "+".join(file.relative_to(checkout).with_suffix("").parts)
        kept = folder / f"{name}.result.json"
        if re.search(arguments.only, name):
            if arguments.again and kept.exists() and json.loads(kept.read_text())["verdict"] != "equal":
                kept.unlink()
            if not kept.exists():
                queue.put((file, model, name))
            (folder / f"{name}.forecast.json").write_text(json.dumps(forecast_of(file, trainer, model, folder / name)))
    options = (queue, scripts[0][1], folder, arguments)
    workers = [context.Process(target=work, args=options) for _ in range(arguments.jobs)]
    for worker in workers:
        queue.put(None)
        worker.start()
    for worker in workers:
        worker.join()
    shutil.rmtree(Path.cwd())
    print(f"{checkout.name}: {len(scripts)} scripts; this part took {(time.monotonic() - began) / 60:.1f} minutes")


def wrong_forecasts(result):
    for name, state in result["forecast"]["states"].items():
        if state not in ("pending", (seen := result["patches"][name])["state"]):
            yield f"{result['script']}: {name} was forecast as {state}, and is {seen['state']}: {seen['reason']}"


def report(folder):
    files = sorted(folder.glob("*/*.result.json"))
    results = [json.loads(file.read_text()) | {"script": f"{file.parent.name}/{file.name[:-12]}"} for file in files]
    for result in results:
        result["forecast"] = json.loads((folder / f"{result['script']}.forecast.json").read_text())
    equal = [result for result in results if result["verdict"] == "equal"]
    print(*(line(result) for result in results if result["verdict"] != "equal"), sep="\n")
    print(f"{len(results)} scripts: {dict(Counter(result['verdict'] for result in results))}")
    gap = max((result["gap"] for result in equal), default=0)
    print(f"{len(equal) / len(results):.0%} are equal; the largest gap is {gap:.1e}")
    print(f"{sum('repeats' in result for result in results)} shrank to the same job as another")
    wrong = [text for result in equal for text in wrong_forecasts(result)]
    print(
        *wrong,
        f"`check` forecast {len(wrong)} of {sum(len(result['forecast']['states']) for result in equal)} states wrongly",
        sep="\n",
    )
    print(f"It could not tell {sum([*result['forecast']['states'].values()].count('pending') for result in equal)}")
    are_met = [acts_often_enough(equal, names, *target) for names, target in TARGETS.items()]
    if shares := sorted(filter(None, map(flops_share, equal))):
        fewer = sum(share <= 0.85 for share in shares)
        print(
            f"{fewer} of {len(shares)} do at least 15% fewer FLOPs (target 80%); median x{shares[len(shares) // 2]:.2f}"
        )
        are_met.append(fewer >= 0.8 * len(shares))
    verified = Counter(result["patches"]["verify"]["reason"].partition(":")[0] for result in equal)
    print(f"`verify` said: {dict(verified)}")
    peaks = [result["peak_bytes"] for result in equal if all(result["peak_bytes"].values())]
    if ratios := sorted(peak["patched"] / peak["stock"] for peak in peaks):
        print(
            f"Peak memory over stock's, on {len(ratios)}: median {ratios[len(ratios) // 2]:.3f}, most {ratios[-1]:.3f}"
        )
    trials = [
        result["verify_peak_bytes"] / result["peak_bytes"]["stock"]
        for result in equal
        if result.get("verify_peak_bytes")
    ]
    print(f"In verify's trials, the most was {max(trials, default=0):.3f}")
    are_sound = all(result["verdict"] in ("equal", "stock_fails") or result["corrects"] for result in results)
    return not wrong and are_sound and all(are_met) and "differs" not in verified


def acts_often_enough(results, names, kind, target):
    """Print on how many scripts these patches were applied and changed something. The target is for the former."""
    statuses = [result["patches"] for result in results if kind in result["forecast"]["is"]]
    applied = sum(any(status[name]["state"] == "applied" for name in names) for status in statuses)
    text = f"{' or '.join(names)}: applied on {applied} of the {len(statuses)} scripts {kind}"
    if HAS_ACTED.keys() >= set(names):
        acted = sum(any(re.search(HAS_ACTED[name], status[name]["reason"]) for name in names) for status in statuses)
        text += f", and changed something on {acted}"
    print(text)
    return applied >= target * len(statuses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path)
    parser.add_argument("--dir", type=Path, default=Path("rlpatch-runs/sweep"))
    parser.add_argument("--only", default="")
    parser.add_argument("--steps", type=int, default=2)  # the second batch is the first with every shortcut
    parser.add_argument("--headroom", type=float)
    parser.add_argument("--jobs", type=int, default=2)
    for flag in ("--bf16", "--memory", "--verify-alone", "--again", "--report"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    # Megatron's own buckets are larger than these models.
    os.environ.update(RLPATCH_OVERLAP_BUCKET_SIZE="10000")
    if given.checkout:
        sweep(given.checkout.resolve(), given.dir.resolve() / given.checkout.resolve().name, given)
    if given.report:
        raise SystemExit(not report(given.dir))
