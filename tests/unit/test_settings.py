import json
from dataclasses import replace
from pathlib import Path

import pytest

from rlpatch import SettingsError
from rlpatch.patches import PATCHES
from rlpatch.settings import FLAGS, Settings, resolve
from tests.support import ROOT


def test_arguments_beat_variables_which_beat_defaults():
    variables = {"RLPATCH_TIMING_WAIT_S": "3", "RLPATCH_TIMING_LOGGER": "no"}
    options = resolve({"timing": {"wait_s": 2}}, variables).options("timing")
    assert (options["wait_s"], options["logger"], options["short_step_s"]) == (2.0, False, 3.0)


@pytest.mark.parametrize(
    ("mode", "enabled"), [("off", []), ("0", []), ("observe", ["timing"]), (" OBSERVE ", ["timing"])]
)
def test_the_mode_beats_everything(mode, enabled):
    settings = resolve({"autograd_leak": True, "timing": False, "strict": True}, {"RLPATCH": mode})
    assert [name for name in ("autograd_leak", "timing") if settings.enabled(name)] == enabled
    assert not settings.required("timing")


def test_off_works_even_with_a_wrong_flag():
    assert resolve({"nonsense": 1}, {"RLPATCH": "off", "RLPATCH_NONSENSE": "1"}).mode == "off"


@pytest.mark.parametrize(
    ("arguments", "variables", "required"),
    [
        ({}, {}, []),
        ({"timing": None}, {"RLPATCH_TIMING": ""}, []),
        ({"timing": True}, {"RLPATCH_VERIFY": "1"}, []),
        ({"timing": {}}, {}, []),
        ({}, {"RLPATCH_TIMING_LOGGER": "0", "RLPATCH_VERIFY_STOP": "0"}, []),
        ({"strict": True}, {}, ["timing", "verify"]),
        ({"verify": {"stop": True}}, {}, ["verify"]),
    ],
)
def test_only_strict_requires_a_patch_except_that_a_dry_run_needs_verify(arguments, variables, required):
    settings = resolve(arguments, variables)
    assert [name for name in ("timing", "verify") if settings.required(name)] == required


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ({"gc": {"every": 20}}, {"RLPATCH_GC": "0"}),
        ({"gc.every": 20}, {"RLPATCH_GC": "0"}),
        ({"gc": False}, {"RLPATCH_GC_EVERY": "20"}),
    ],
)
def test_an_option_does_not_turn_its_patch_back_on(arguments, variables):
    settings = resolve(arguments, variables)
    assert (settings.enabled("gc"), settings.options("gc")["every"]) == (False, 20)


def test_an_option_does_not_turn_on_a_patch_that_is_off_by_default(monkeypatch):
    monkeypatch.setitem(FLAGS, "gc", replace(FLAGS["gc"], default=False))
    assert not resolve({"gc": {"every": 20}}, {"RLPATCH_GC_VALVE": "0"}).enabled("gc")
    assert resolve({"gc": True}, {}).enabled("gc")


def test_a_patch_that_was_turned_on_by_name_overrides_a_clusters_own_variable():
    assert resolve({}, {"RLPATCH_VERIFY": "0"} | resolve({"verify": True}, {}).as_variables()).enabled("verify")


@pytest.mark.parametrize(
    ("variable", "hint"), [("RLPATCH_AUTOGRAD_LAEK", "; did you mean 'RLPATCH_AUTOGRAD_LEAK'?"), ("RLPATCH_HOME", ".")]
)
def test_an_unknown_variable_warns_once_and_changes_nothing(capsys, variable, hint):
    assert resolve({}, {variable: "0"}) == resolve({}, {variable: "0", "RLPATCH_EMPTY": ""}) == resolve({}, {})
    assert capsys.readouterr().err == f"rlpatch: warning: unknown variable '{variable}'{hint} It is ignored.\n"


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"timming": False}, {}, "unknown flag 'timming'; did you mean 'timing'"),
        ({"timing": {"loger": False}}, {}, "did you mean 'timing.logger'"),
        ({"strict": True}, {"RLPATCH_AUTOGRAD_LAEK": "0"}, "did you mean 'RLPATCH_AUTOGRAD_LEAK'"),
        ({}, {"RLPATCH_STRICT": "1", "RLPATCH_HOME": "/x"}, "unknown variable 'RLPATCH_HOME'"),
        ({"timing": "maybe"}, {}, "timing must be true or false, not 'maybe'"),
        ({"timing": 2}, {}, "true or false"),
        ({"strict": {"a": 1}}, {}, "true or false"),
        ({"timing": {"wait_s": -1}}, {}, "at least 0"),
        ({"timing": {"wait_s": True}}, {}, "a number"),
        ({}, {"RLPATCH_TIMING_WAIT_S": "nan"}, "RLPATCH_TIMING_WAIT_S must be a number"),
        ({}, {"RLPATCH_TIMING_WAIT_S": "inf"}, "a number"),
        ({}, {"RLPATCH": "watch"}, "on, off or observe"),
        ({"balance": {"cost": "flops"}}, {}, "must be attention or tokens"),
        ({"overlap": {"bucket_size": 1.5}}, {}, "a whole number"),
        ({"dir": ""}, {}, "not empty"),
        ({"dir": 3}, {}, "text"),
        ({"dir": __file__}, {}, "is a file"),
    ],
)
def test_a_mistake_names_its_cause(arguments, variables, message):
    with pytest.raises(SettingsError, match=message):
        resolve(arguments, variables)


def test_the_folder_is_fixed_when_it_is_given(tmp_path):
    assert resolve({"dir": Path("runs/a")}, {}).dir == str(tmp_path / "runs/a")


def test_settings_reach_a_worker_unchanged_as_variables_and_as_json():
    settings = resolve({"autograd_leak": False, "timing": {"wait_s": 0.25}, "dir": "a b/é"}, {})
    assert resolve({}, settings.as_variables()) == settings
    assert Settings.from_dict(json.loads(json.dumps(settings.as_dict())), {"RLPATCH_TIMING": "0"}) == settings


def test_every_flag_is_documented_with_its_default():
    manual = (ROOT / "docs/usage.md").read_text()
    for flag, option in FLAGS.items():
        is_patch = flag in (patch.name for patch in PATCHES)
        assert (f"`{flag}`" if is_patch else f"| `{flag}` | `{option.default}` |") in manual
