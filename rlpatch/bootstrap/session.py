"""rlpatch as it is applied in this process."""

from __future__ import annotations

import atexit
import hashlib
import os
import socket
import time
from typing import Any

import psutil

from rlpatch.batching.budget.tuning import say_what_to_keep
from rlpatch.core import LivePatch, Outcome, Patch, State
from rlpatch.core.engine import Engine
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.messages import tell, warn_once
from rlpatch.core.outcome import TROUBLE
from rlpatch.core.patch import with_hosts
from rlpatch.core.source import find_release
from rlpatch.core.votes import Votes
from rlpatch.patches import PATCHES
from rlpatch.seams import NESTING
from rlpatch.settings import Settings
from rlpatch.telemetry import recorder
from rlpatch.telemetry.collector import Watch
from rlpatch.telemetry.links import FileLink, RayLink
from rlpatch.telemetry.reporter import POLL_S
from rlpatch.telemetry.rows import Destination, new_run_name, run_name
from rlpatch.tools.diagnose.live import Watcher
from rlpatch.trainers import UPSTREAMS
from rlpatch.trainers.ray import CONNECT_SITE
from rlpatch.trainers.torch import find_peers
from rlpatch.version import __version__

# Lets the ranks that one torchrun starts share a record.
RUN_VARIABLE = "_RLPATCH_RUN"


class Session:
    def __init__(
        self, settings: Settings, plumbing: Patch[Any] | None, in_job: bool = False, driver_version: str | None = None
    ) -> None:
        self.settings, self.in_job, self.driver_version = settings, in_job, driver_version
        live = [
            LivePatch(patch, settings.options(patch.name), settings.required(patch.name), folder=settings.dir)
            for patch in PATCHES
            if settings.enabled(patch.name)
        ]
        self._patches = {each.patch.name: each for each in live}
        live = with_hosts(live)
        for each in live:
            each.votes, each.is_strict = Votes(each.patch.name, find_peers), settings.strict
        self._plumbing = [LivePatch(plumbing, required=True)] if plumbing else []
        self.engine = Engine([*live, *self._plumbing], UPSTREAMS, NESTING)
        self._surveyed = driver_version is not None  # the driver has done it
        self._run = ("RANK" in os.environ and os.environ.get(RUN_VARIABLE)) or _launchers_run() or new_run_name()
        self._owns_collector = False

    def outcomes(self) -> dict[str, Outcome]:
        disabled = {each.name: Outcome(State.DISABLED, self.settings.why_disabled(each.name)) for each in PATCHES}
        return disabled | {name: live.outcome() for name, live in self._patches.items()}

    def check(self) -> None:
        """Warn about what cannot apply, or raise if it must."""
        self.engine.catch_up()
        if not self._surveyed:
            self._surveyed = True
            self.engine.survey()
        way_in = self._plumbing[0].sites.get(CONNECT_SITE.target) if self._plumbing and not self.in_job else None
        if way_in and way_in.state in TROUBLE:
            raise UnsupportedError(
                f"cannot reach Ray's workers: {way_in.reason}. Remove apply(), and put "
                "worker_process_setup_hook: rlpatch.setup_worker in the job's runtime env."
            )
        for name, live in self._patches.items():
            if live.required and (outcome := live.installed()).state in TROUBLE:
                raise UnsupportedError(
                    f"{name} is {outcome.state}: {outcome.reason}. It was asked for by name or by strict; "
                    f"leave it at its default to train without that part, or set {name}=False."
                )

    def report_to_file(self) -> None:
        if "timing" in self._patches:
            os.environ[RUN_VARIABLE] = self._run
            destination, watch = self._destination(), self._watch()
            link = FileLink(destination, os.environ.get("RANK", "0") == "0", watch)
            recorder.current().connect(link, self.outcomes, True, lambda: FileLink(destination, False, watch))

    def report_to_collector(self) -> None:
        if "timing" in self._patches:
            # With no patched driver, the first worker that has something to report starts the collector.
            link = RayLink(None if self.driver_version else self._destination(), self._watch())
            recorder.current().connect(link, self.outcomes, speaks=False)
            recorder.current().speaks_once_driving = self.driver_version is None

    def start_collector(self) -> None:
        if "timing" not in self._patches:
            return
        destination = self._destination()
        link = RayLink(destination, self._watch())
        try:
            link.open()
        except Exception as error:
            warn_once("collector", f"cannot start the collector ({error}). Training goes on without a record.")
            return
        tell(f"recording to {destination.path}")
        self._owns_collector = True
        recorder.current().connect(link, self.outcomes, speaks=True)
        recorder.current().identify_by_default("launcher")
        atexit.register(self.leave_ray)  # the recorder's own exit hook would hang up first

    def leave_ray(self) -> None:
        """Deliver the last rows while Ray still can."""
        if self._owns_collector:
            self._owns_collector = False
            recorder.current().flush()
            time.sleep(2 * POLL_S)  # for the workers' last rows
            last = recorder.current().disconnect()
            say_what_to_keep(*last.budgets)  # Ray kills its workers, so they cannot say this as they exit
            # SkyRL starts and stops Ray once just to probe the GPUs, which deserves no record of its own.
            if last.has_work:
                self._run = new_run_name()
        elif self.in_job:
            recorder.current().disconnect(wait_s=1.0)

    def _watch(self) -> Watch | None:
        return Watcher if self.settings.options("timing")["diagnose"] else None

    def _destination(self) -> Destination:
        releases = filter(None, map(find_release, UPSTREAMS))
        packages = {release.upstream.distribution: str(release.version) for release in releases}
        about = {"rlpatch": __version__, "settings": self.settings.as_dict(), "packages": packages}
        return Destination(self.settings.dir, self._run, about)


def _launchers_run() -> str | None:
    """The ranks that torchrun or deepspeed starts on a node all name their record after that process."""
    if not ({"TORCHELASTIC_RUN_ID", "LOCAL_SIZE"} & os.environ.keys() and "RANK" in os.environ):
        return None
    try:
        launcher = psutil.Process(os.getppid())
        if "LOCAL_RANK" in launcher.environ():  # a wrapper, or a rank that started this process
            return None
        who = f"{socket.gethostname()} {launcher.pid} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        return run_name(launcher.create_time(), hashlib.sha256(who.encode()).hexdigest()[:6])
    except psutil.Error:
        return None


_current: Session | None = None


def current() -> Session | None:
    return _current


def begin(session: Session) -> Session:
    global _current
    end()
    _current = session
    session.engine.start()
    return session


def end() -> None:
    global _current
    if _current is not None:
        _current.engine.stop()
        _current = None
