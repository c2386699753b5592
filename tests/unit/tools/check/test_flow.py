"""Following a config's sections through a trainer's source."""

import ast
import textwrap

import pytest

from rlpatch.tools.check.releases.flow import settings_read


def read_in(*sources, classes=()):
    modules = [ast.parse(textwrap.dedent(source)) for source in sources]
    read = settings_read(modules, ["optim"], classes)
    return {name: switches for (_, name), switches in read.items() if name != "get"}


@pytest.mark.parametrize(
    "source",
    [
        "rate = config.actor.optim.lr",
        "section = config['optim']\nsection.get('lr', 0)",
        "getattr(copy.deepcopy(config.optim) if wanted else None, 'lr')",
        "def build(model, settings): return settings.lr\nbuild(model, config.optim)",
        "def pick(config): return config.optim\npick(config).lr",
        "def build(settings): return settings.lr\npartial(build, settings=config.optim)",
        "NAMES = ('lr',)\nOTHERS = ('momentum',)\nvalues = [config.optim.get(name) for name in NAMES]",
    ],
)
def test_a_read_is_found_however_the_section_gets_there(source):
    assert read_in(source) == {"lr": set()}


def test_a_section_is_followed_across_modules_and_through_an_attribute():
    engine = """
        class Engine:
            def __init__(self, model, settings):
                self.settings, self.model = settings, model

            def build(self):
                return Adam(lr=self.settings.lr)
    """
    assert read_in(engine, "Engine(model, config.optim)") == {"lr": set()}
    assert read_in(engine, "Engine(model, config.rollout)") == {}


@pytest.mark.parametrize("source", ["config.rollout.lr", "config.optim.lr = 1", "log('optim.lr')"])
def test_the_name_alone_is_no_read(source):
    assert read_in(source) == {}


def test_a_function_counts_only_if_this_backend_uses_it():
    shared = "def build(settings): return settings.betas"
    assert read_in(shared, "Scheduler(settings=config.optim)") == {}
    assert read_in(shared, "Scheduler(build, settings=config.optim)") == {"betas": set()}


def test_a_switch_is_reported_only_if_every_read_is_under_it():
    guarded = "if config.optim.lean and verbose:\n    use(config.optim.dtype)\n"
    assert read_in(guarded)["dtype"] == {"lean"}
    assert read_in(guarded + "else:\n    use(config.optim.dtype)")["dtype"] == set()


def test_a_computed_name_may_be_any_text_in_its_module():
    assert read_in("name = choose('lr', 'betas')\ngetattr(config.optim, name)").keys() == {"lr", "betas"}


def test_a_config_class_and_its_bases_read_their_own_section():
    source = """
        class Base:
            def __post_init__(self):
                self.clip = self.old_clip

        class Settings(Base): ...
    """
    assert read_in(source) == {}
    assert read_in(source, classes=[("Settings", "optim")]) == {"old_clip": set()}
    assert read_in(source, "class Actor:\n    optim: Settings | None") == {"old_clip": set()}
