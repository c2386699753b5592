import json
from pathlib import Path

import pytest

from rlpatch import SettingsError
from rlpatch.patches import PATCHES
from rlpatch.settings import FLAGS, Settings, resolve
from tests.support import ROOT


def test_arguments_beat_variables_which_beat_defaults():
    variables = {"RLPATCH_TIMING_WAIT_S": "3", "RLPATCH_TIMING_LOGGER": "no"}
    options = resolve({"timing": {"wait_s": 2}}, variables).options("timing")
    assert options == {"wait_s": 2.0, "short_step_s": 3.0, "logger": False, "device_events": True, "diagnose": True}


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
        ({}, {}, False),
        ({"timing": None}, {"RLPATCH_TIMING": ""}, False),
        ({"timing": True}, {}, True),
        ({"timing": {}}, {}, True),
        ({}, {"RLPATCH_TIMING_LOGGER": "0"}, True),
        ({"strict": True}, {}, True),
    ],
)
def test_a_patch_is_required_when_named_or_strict(arguments, variables, required):
    assert resolve(arguments, variables).required("timing") is required


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"timming": False}, {}, "unknown flag 'timming'; did you mean 'timing'"),
        ({"timing": {"loger": False}}, {}, "did you mean 'timing.logger'"),
        ({}, {"RLPATCH_AUTOGRAD_LAEK": "0"}, "did you mean 'RLPATCH_AUTOGRAD_LEAK'"),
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


def test_settings_survive_both_ways_to_a_worker():
    settings = resolve({"autograd_leak": False, "timing": {"wait_s": 0.25}, "dir": "a b/é"}, {})
    assert resolve({}, settings.as_variables()) == settings
    assert Settings.from_dict(json.loads(json.dumps(settings.as_dict())), {"RLPATCH_TIMING": "0"}) == settings


def test_every_flag_is_documented_with_its_default():
    manual = (ROOT / "docs/usage.md").read_text()
    for flag, option in FLAGS.items():
        is_patch = flag in (patch.name for patch in PATCHES) and option.default is True
        assert (f"`{flag}`" if is_patch else f"| `{flag}` | `{option.default}` |") in manual
