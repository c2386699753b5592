"""A command that trains a shrunk launch with real vLLM, and starts quickly, since it forks from a rehearsal's server.

It is what the tests give to `rlpatch tune`, which runs its command many times.
"""

import contextlib
import os
import pickle
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

from rlpatch.tools.rehearsal.launch import host, runs
from rlpatch.tools.rehearsal.launch.plan import Plan
from rlpatch.tools.rehearsal.launch.reading import Command

MOST_STEPS = 10


@contextlib.contextmanager
def commands(trainer, folder, engine="vllm"):
    """Yield a function that takes Python's arguments for a launch, and returns the command that trains it."""
    with host.start(trainer, folder / "server", {}, engine) as server:

        def command_for(arguments, **options):
            own = Path(tempfile.mkdtemp(dir=folder))
            (own / "inputs").mkdir()
            options = {"steps": MOST_STEPS, "engine": engine, "counts_memory": False} | options
            plan = Plan(trainer, arguments, str(own), patched=True, is_alone=True, **options)
            request = server.folder, server.python, server.server.pid, Command(trainer, arguments, {}, own / "inputs")
            (own / "request").write_bytes(pickle.dumps((*request, plan)))
            return [sys.executable, "-m", "tests.harness.forked_job", str(own / "request")]

        yield command_for


def journals_of(command):
    """Return the journal of each time that a command has run."""
    return list(Path(command[-1]).parent.glob("*/patched-alone/journal.jsonl"))


def main(request):
    folder, python, pid, command, plan = pickle.loads(Path(request).read_bytes())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the forks are ended too
    variables = runs._variables

    def with_ours(*arguments):
        """A rehearsal drops the variables of a real job, which here are the point. Its guard must let them write."""
        ours = {name: value for name, value in os.environ.items() if name.startswith(("RLPATCH", "_RLPATCH"))}
        given = variables(*arguments) | ours
        folders = (given["_RLPATCH_WRITABLE"], ours.get("_RLPATCH_DRY_RUN_FOLDER"), ours.get("RLPATCH_DIR"))
        return given | {"_RLPATCH_WRITABLE": "\n".join(filter(None, folders))}

    runs._variables = with_ours
    plan = replace(plan, folder=tempfile.mkdtemp(dir=plan.folder))
    try:
        return runs.run(host.Host(folder, python, psutil.Process(pid)), command, plan, lambda _: None).error
    finally:
        print(runs.Attempt(plan).log.read_text(errors="replace"))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
