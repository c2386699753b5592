"""The state of rlpatch in this process: its settings, its installed patches, and where its timings go."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import socket
import time
from typing import TYPE_CHECKING, Any

import psutil

from rlpatch.batching.budget.tuning import say_what_to_keep
from rlpatch.bootstrap.trial import TRIAL
from rlpatch.core import LivePatch, Outcome, Patch, State
from rlpatch.core.engine import Engine
from rlpatch.core.errors import UnsupportedError
from rlpatch.core.messages import bypass_logger, is_first_rank, tell, warn_once
from rlpatch.core.outcome import TROUBLE
from rlpatch.core.patch import with_hosts
from rlpatch.core.source import find_release
from rlpatch.core.votes import Votes
from rlpatch.patches import PATCHES
from rlpatch.seams import NESTING
from rlpatch.settings import Settings
from rlpatch.telemetry import recorder
from rlpatch.telemetry.collector import Watch
from rlpatch.telemetry.hangs.watchdog import Limits
from rlpatch.telemetry.links import FileLink, RayLink
from rlpatch.telemetry.reporter import POLL_S
from rlpatch.telemetry.rows import Destination, new_run_name, run_name
from rlpatch.trainers import UPSTREAMS
from rlpatch.trainers.ray import CONNECT_SITE
from rlpatch.trainers.torch import find_peers
from rlpatch.version import __version__

if TYPE_CHECKING:
    from rlpatch.telemetry.run import Run, Step
    from rlpatch.tools.diagnose.live import Watcher

# Lets the ranks that one torchrun starts share a record.
RUN_VARIABLE = "_RLPATCH_RUN"


class _LazyWatcher:
    """Live diagnosis, imported when the first step ends. So `apply()` loads no tool, and neither does a Ray worker."""

    def __init__(self, record: str) -> None:
        self._record = record

    def __call__(self, run: Run, step: Step) -> object:
        return self._watcher(run, step)

    @functools.cached_property
    def _watcher(self) -> Watcher:
        from rlpatch.tools.diagnose.live import Watcher

        return Watcher(self._record)


class Session:
    """The patches that one call of `apply()`, or one worker's setup hook, has installed in this process.

    `bootstrap` is the patch that carries rlpatch into Ray's workers. `in_job` is true in those workers, and
    `driver_version` is set there if a patched driver started the job.
    """

    def __init__(
        self,
        settings: Settings,
        bootstrap: Patch[Any] | None,
        *,
        in_job: bool = False,
        driver_version: str | None = None,
    ) -> None:
        self.settings, self.in_job, self.driver_version = settings, in_job, driver_version
        self.patches = {
            patch.name: LivePatch(
                patch, settings.options(patch.name), required=settings.required(patch.name), folder=settings.dir
            )
            for patch in PATCHES
            if settings.enabled(patch.name)
        }
        installed = with_hosts(list(self.patches.values()))
        for live in installed:
            live.votes, live.is_strict = Votes(live.patch.name, find_peers), settings.strict
        self._bootstrap = [LivePatch(bootstrap, required=True)] if bootstrap else []
        # The trial is innermost, so that it sees the config and the metrics as the patches leave them.
        self._trial = [LivePatch(TRIAL, {"request": settings.trial}, required=True)] if settings.trial else []
        self.engine = Engine([*self._trial, *installed, *self._bootstrap], UPSTREAMS, NESTING)
        self._surveyed = driver_version is not None  # the driver has done it
        self._run = (
            ("RANK" in os.environ and os.environ.get(RUN_VARIABLE)) or _run_name_from_launcher() or new_run_name()
        )
        self._owns_collector = False

    def outcomes(self) -> dict[str, Outcome]:
        """Return the status of every patch, including the disabled ones."""
        disabled = {patch.name: Outcome(State.DISABLED, self.settings.why_disabled()) for patch in PATCHES}
        return disabled | {name: live.outcome() for name, live in self.patches.items()}

    def check_installed(self) -> None:
        """Warn about each patch that cannot be installed, or raise UnsupportedError if the job needs it."""
        self.engine.catch_up()
        if not self._surveyed:
            self._surveyed = True
            self.engine.survey()
        ray_connect = self._bootstrap[0].sites.get(CONNECT_SITE.target) if self._bootstrap and not self.in_job else None
        if ray_connect and ray_connect.state in TROUBLE:
            raise UnsupportedError(
                f"cannot reach Ray's workers: {ray_connect.reason}. Remove apply(), and put "
                "worker_process_setup_hook: rlpatch.setup_worker in the job's runtime env."
            )
        for live in (*self._trial, *self.patches.values()):
            if live.required and (outcome := live.installed()).state in TROUBLE:
                if (name := live.patch.name) in ("verify", TRIAL.name) and self.settings.is_dry_run:
                    advice = "Without it the job would train and save, which a dry run forbids."
                else:
                    advice = f"To train without it, set {name}=False, or turn `strict` off."
                raise UnsupportedError(f"{name} is {outcome.state}: {outcome.reason}. {advice}")

    def report_to_file(self) -> None:
        """Write this process's timings straight to the run record, as a process without Ray does."""
        if "timing" in self.patches:
            os.environ[RUN_VARIABLE] = self._run
            destination, watch = self._destination(), self._watch()
            link = FileLink(destination, announce=is_first_rank(), watch=watch)
            link_for_forks = functools.partial(FileLink, destination, announce=False, watch=watch)
            recorder.current().connect(link, self.outcomes, speaks=True, link_for_forks=link_for_forks)

    def report_to_collector(self) -> None:
        """Send this worker's timings to the job's collector actor."""
        if "timing" in self.patches:
            # With no patched driver, the first worker that has something to report starts the collector.
            link = RayLink(None if self.driver_version else self._destination(), self._watch(), self._hang_limits())
            recorder.current().connect(link, self.outcomes, speaks=False)
            recorder.current().speaks_once_driving = self.driver_version is None

    def start_collector(self) -> None:
        """Start the actor that writes the job's record, and send this driver's timings to it."""
        if "timing" not in self.patches:
            return
        destination = self._destination()
        link = RayLink(destination, self._watch(), self._hang_limits())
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
        """Deliver the last timings before Ray shuts down."""
        if self._owns_collector:
            self._owns_collector = False
            recorder.current().flush()
            time.sleep(2 * POLL_S)  # for the workers' last reports
            last = recorder.current().disconnect()
            say_what_to_keep(*last.budgets)  # Ray kills its workers, so they cannot say this as they exit
            # SkyRL starts and stops Ray once just to probe the GPUs, which deserves no record of its own.
            if last.has_work:
                self._run = new_run_name()
        elif self.in_job:
            recorder.current().disconnect(wait_s=1.0)

    def _watch(self) -> Watch | None:
        return _LazyWatcher if self.settings.options("timing")["diagnose"] else None

    def _hang_limits(self) -> Limits | None:
        options = self.settings.options("timing")
        limits = Limits(*(float(options[name]) for name in ("hang_s", "hang_factor", "hang_pause_s")))
        return limits if limits.least_s else None

    def _destination(self) -> Destination:
        releases = filter(None, map(find_release, UPSTREAMS))
        packages = {release.upstream.distribution: str(release.version) for release in releases}
        about = {"rlpatch": __version__, "settings": self.settings.as_dict(), "packages": packages}
        return Destination(self.settings.dir, self._run, about)


def _run_name_from_launcher() -> str | None:
    """Return a run name derived from the parent torchrun or deepspeed, so that its ranks share a record."""
    if not ({"TORCHELASTIC_RUN_ID", "LOCAL_SIZE"} & os.environ.keys() and "RANK" in os.environ):
        return None
    try:
        launcher = psutil.Process(os.getppid())
        if "LOCAL_RANK" in launcher.environ():  # a wrapper, or a rank that started this process
            return None
        identity = f"{socket.gethostname()} {launcher.pid} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        return run_name(launcher.create_time(), hashlib.sha256(identity.encode()).hexdigest()[:6])
    except psutil.Error:
        return None


_current: Session | None = None


def current() -> Session | None:
    """Return this process's session, or None if rlpatch is not applied."""
    return _current


def begin(session: Session) -> Session:
    """End the current session, install this one's patches, and return it."""
    global _current
    end()
    _current = session
    # `rlpatch verify` reads the verdict from the job's output, so a dry run cannot be silenced.
    bypass_logger(enabled=session.settings.is_dry_run)
    session.engine.start()
    return session


def end() -> None:
    """Remove the current session's patches, if there is one."""
    global _current
    if _current is not None:
        _current.engine.stop()
        _current = None
        bypass_logger(enabled=False)
