import asyncio
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import sys
import textwrap
import types

import pytest
from ray import cloudpickle

from rlpatch import seams
from rlpatch.core import LivePatch, Patch, Site, State, Upstream, raising_errors
from rlpatch.core.engine import Engine
from rlpatch.core.hook import wrap_attribute

SOURCE = """
    import functools

    def double(x, scale=2):
        return x * scale

    def fail(x):
        raise KeyError(x)

    def count(x):
        yield x

    def hide(function):
        def hidden(*args, **kwargs):
            return function(*args, **kwargs)
        return hidden

    class Worker:
        def run(self, x):
            return x

        @hide
        def opaque(self, x):
            return x

        async def later(self, x):
            return x

        @hide
        async def secretly_later(self, x):
            return x

    Worker.run.dispatch = "all"
"""
_names = (f"toy{number}" for number in itertools.count())


class Toy:
    def __init__(self, folder, through_seam):
        self.name, self.engines, self.through_seam = next(_names), [], through_seam
        self.folder = folder / self.name
        self.folder.mkdir()
        self.write("__init__.py", "")
        self.write("version", "1.0")
        self.write("work.py", SOURCE)

    def write(self, file, text):
        (self.folder / file).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def load(self, module="work"):
        return importlib.import_module(f"{self.name}.{module}")

    def patch(self, target, takes="x", releases="", module="work", **advice):
        advice = advice or {"wraps": lambda call: call.proceed() + 1}
        site = Site(f"{self.name}.{module}:{target}", releases, takes, read=lambda call: call.argument("x"))
        point, sites = (seams.UPDATE, seams.UPDATE.at(site)) if self.through_seam else (site, {})
        live = LivePatch(Patch("toy", **{kind: point.to(handler) for kind, handler in advice.items()}))
        self.engine = Engine([live], [Upstream(self.name, self.name, sites, version_file="version")])
        self.engines.append(self.engine)
        self.engine.start()
        return live


@pytest.fixture(params=["direct", "seam"])
def toy(request, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    toy = Toy(tmp_path, through_seam=request.param == "seam")
    yield toy
    for engine in toy.engines:
        engine.stop()


def test_waits_for_the_import_then_counts_calls(toy):
    live = toy.patch("double")
    assert live.outcome().state is State.PENDING
    assert toy.name not in sys.modules

    assert toy.load().double(2) == 5
    assert (live.outcome().state, live.outcome().calls) == (State.APPLIED, 1)


def test_copies_made_before_and_after_are_patched_and_restored(toy):
    toy.write("early.py", "from .work import double as twice")
    toy.write("late.py", "from .work import double")
    early, original = toy.load("early"), toy.load().double
    toy.patch("double")
    late = toy.load("late")
    assert (early.twice(2), late.double(2)) == (5, 5)

    toy.engine.stop()
    assert early.twice is late.double is toy.load().double is original


def test_undo_before_the_import_leaves_it_alone(toy):
    toy.patch("double")
    toy.engine.stop()
    assert toy.load().double(2) == 4


def test_undo_keeps_a_later_wrapper_and_only_passes_calls_on(toy):
    toy.patch("Worker.run")
    worker = toy.load().Worker
    ours = worker.run
    worker.run = theirs = functools.wraps(ours)(lambda self, x: ours(self, x) * 10)
    assert worker().run(1) == 20

    toy.engine.stop()
    assert worker.run is theirs
    assert worker().run(1) == 10


def test_applying_from_inside_the_target_waits_until_it_is_whole(toy, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "apply_toy", lambda: seen.append(toy.patch("double")), raising=False)
    toy.write("work.py", "import sys\nsys.apply_toy()\n" + textwrap.dedent(SOURCE))
    assert toy.load().double(2) == 5
    assert seen[0].outcome().state is State.APPLIED
    assert type(toy.load().__spec__) is importlib.machinery.ModuleSpec


def test_a_module_that_another_import_hook_loads_is_patched_before_it_is_used(toy, monkeypatch):
    toy.write("user.py", "from .work import double\nAT_IMPORT = double(2)")
    toy.patch("double")
    monkeypatch.setattr(sys, "meta_path", [importlib.machinery.PathFinder, *sys.meta_path])
    assert toy.load("user").AT_IMPORT == 5
    assert type(toy.load().__spec__.loader) is type(toy.load().__loader__) is importlib.machinery.SourceFileLoader


def load_from_path(toy, name, register=True, lazily=False):
    spec = importlib.util.spec_from_file_location(name, toy.folder / "work.py")
    spec.loader = importlib.util.LazyLoader(spec.loader) if lazily else spec.loader
    module = importlib.util.module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("lazily", [False, True])
def test_a_module_that_is_loaded_from_its_path_is_patched_before_it_is_used(toy, lazily):
    toy.patch("double")
    assert load_from_path(toy, f"{toy.name}.work", lazily=lazily).double(2) == 5


def test_a_private_copy_does_not_keep_the_real_module_from_being_patched(toy):
    toy.patch("double")
    copy = load_from_path(toy, f"{toy.name}.work", register=False)
    assert (copy.double(2), toy.load().double(2)) == (4, 5)


def test_catches_up_on_a_module_that_was_registered_by_hand(toy):
    live = toy.patch("double")
    sys.modules[f"{toy.name}.work"] = work = load_from_path(toy, f"{toy.name}.work", register=False)
    assert live.outcome().state is State.PENDING

    assert toy.engine.catch_up() == [f"{toy.name}.work"]
    assert work.double(2) == 5


def test_a_copy_that_runs_under_another_name_is_reported(toy, capsys):
    toy.write("work.py", "def double(x):\n    return x()")
    live = toy.patch("double")
    copy = load_from_path(toy, f"renamed_{toy.name}")
    toy.engine.report_unreached_callers()
    assert live.outcome().state is State.PENDING

    copy.double(toy.engine.report_unreached_callers)
    assert live.outcome().state is State.UNSUPPORTED
    assert f"toy cannot act: a copy of {toy.name}.work is running" in capsys.readouterr().err


def test_a_wrapper_keeps_attributes_and_signature(toy):
    toy.patch("Worker.run")
    run = toy.load().Worker.run
    assert (run.dispatch, str(inspect.signature(run))) == ("all", "(self, x)")


@pytest.mark.parametrize("method", ["later", "secretly_later"])
def test_a_coroutine_is_surrounded_until_it_ends(toy, method):
    events = []

    @contextlib.contextmanager
    def around(call):
        events.append(call.argument("x"))
        yield
        events.append("left")

    async def main():
        pending = getattr(toy.load().Worker(), method)(7)
        assert "left" not in events
        return await pending

    toy.patch(f"Worker.{method}", around=around)
    assert inspect.iscoroutinefunction(getattr(toy.load().Worker, method)) == (method == "later")
    assert (asyncio.run(main()), events) == (7, [7, "left"])


@pytest.mark.parametrize("call", [lambda f: f(3, 4), lambda f: f(3, scale=4), lambda f: f(scale=4, x=3)])
def test_arguments_are_found_however_they_are_passed(toy, call):
    def square_scale(call):
        call.replace("scale", call.argument("scale") ** 2)
        return call.proceed()

    toy.patch("double", wraps=square_scale)
    assert call(toy.load().double) == 48


@pytest.mark.parametrize(
    ("target", "takes", "reason"),
    [
        ("gone", "", "has no"),
        ("Gone.run", "", "has no"),
        ("double", "x y", "does not take y"),
        ("Worker.opaque", "y", "does not take y"),
        ("count", "x", "is a generator"),
        ("Worker.later", "x", "is a coroutine"),
    ],
)
def test_an_unknown_shape_is_unsupported_and_warns_once(toy, capsys, target, takes, reason):
    live = toy.patch(target, takes)
    toy.engine.survey()
    assert toy.load().double(2) == 4
    assert live.outcome().state is State.UNSUPPORTED
    assert reason in live.outcome().reason
    assert capsys.readouterr().err.count("warning") == 1


def test_a_site_is_missed_only_where_it_is_expected_but_patched_wherever_it_exists(toy):
    absent, present = toy.patch("gone", releases=">=2"), toy.patch("double", releases=">=2")
    toy.load()
    assert (absent.outcome().state, present.outcome().state) == (State.PENDING, State.APPLIED)


@pytest.mark.parametrize(("version", "state"), [("1.0", State.UNSUPPORTED), ("1.0.dev", State.PENDING)])
def test_the_survey_finds_a_missing_module_without_importing(toy, version, state):
    toy.write("version", version)
    live = toy.patch("double", module="moved")
    toy.engine.survey()
    assert live.outcome().state is state
    assert toy.name not in sys.modules


@contextlib.contextmanager
def fails_on_leaving(_):
    yield
    raise ValueError("our bug")


@pytest.mark.parametrize(
    "advice",
    [
        {"wraps": lambda call: int("our bug")},
        {"wraps": lambda call: call.proceed() + int("our bug")},
        {"around": lambda call: int("our bug")},
        {"around": fails_on_leaving},
    ],
)
def test_a_bug_in_a_patch_runs_upstream_exactly_once(toy, capsys, advice):
    toy.write("work.py", "calls = []\ndef double(x):\n    calls.append(x)\n    return 2 * x")
    live = toy.patch("double", **advice)
    assert [toy.load().double(x) for x in (1, 2)] == [2, 4]
    assert toy.load().calls == [1, 2]
    assert live.outcome().state is State.FAILED
    assert "our bug" in live.outcome().reason
    assert capsys.readouterr().err.count("warning") == 1


@pytest.mark.parametrize(
    "advice", [{"wraps": lambda c: c.proceed()}, {"around": lambda _: contextlib.suppress(KeyError)}]
)
def test_upstreams_own_error_passes_through(toy, advice):
    live = toy.patch("fail", **advice)
    with pytest.raises(KeyError):
        toy.load().fail(1)
    assert live.outcome().state is State.APPLIED


def test_a_handler_that_raises_its_errors_does_not_fall_back_to_upstream(toy):
    toy.patch("double", wraps=raising_errors(lambda call: call.proceed() + int("our bug")))
    with pytest.raises(ValueError, match="our bug"):
        toy.load().double(1)


def test_a_wrapper_that_is_sent_by_value_finds_the_receivers_handler(toy):
    live = toy.patch("double", wraps=lambda call: call.proceed() + call.facts)
    wrapper = toy.load().double
    del toy.load().double  # or it would be pickled by name
    assert cloudpickle.loads(cloudpickle.dumps(wrapper))(2) == 6
    assert (live.outcome().state, live.calls) == (State.APPLIED, 1)


def test_an_objects_attribute_is_wrapped_once_until_the_engine_stops():
    live = LivePatch(Patch("toy", wraps=seams.UPDATE.to(lambda call: call.proceed() + call.argument("batch"))))
    engine, group = Engine([live], []), types.SimpleNamespace(update_actor=lambda batch: 10 * batch)
    engine.start()
    for _ in range(2):
        wrap_attribute(live, seams.UPDATE, Site("toy:WorkerGroup.update_actor"), group)
    assert group.update_actor(2) == 22

    engine.stop()
    assert group.update_actor(2) == 20


def test_a_stale_wrapper_pickles_without_the_patch(toy):
    live = toy.patch("double")
    live.state = (letter for letter in "cannot be pickled")
    stale = toy.load().double
    toy.engine.stop()
    assert cloudpickle.loads(cloudpickle.dumps(stale))(2) == 4
