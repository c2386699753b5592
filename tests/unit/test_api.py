import inspect
import json
import sys
import typing

import pytest

import rlpatch
from rlpatch.bootstrap import session
from rlpatch.patches import PATCHES
from rlpatch.settings import FLAGS, GENERAL
from rlpatch.tools.rehearsal.ranks import RankFailedError, fork_ranks
from tests.support import status


def test_importing_and_applying_import_nothing_heavy(shell):
    shell.python(
        """
        import sys, rlpatch, rlpatch.tools.cli
        states = {name: outcome.state for name, outcome in rlpatch.apply().items() if outcome.state != "pending"}
        assert states == {"drafts": "disabled"}, states
        heavy = {"torch", "ray", "verl", "skyrl", "megatron", "numpy", "rlpatch.tools.rehearsal"} & set(sys.modules)
        assert not heavy, heavy
        """
    )
    assert not (shell.folder / "rlpatch-runs").exists()


def test_no_tool_is_imported_until_live_diagnosis_gets_its_first_step(shell):
    shell.python(
        """
        import sys, time, rlpatch

        rlpatch.apply()
        assert not [name for name in sys.modules if name.startswith("rlpatch.tools")]
        for _ in range(200):
            rlpatch.step()
            time.sleep(0.05)
            if "rlpatch.tools.diagnose.live" in sys.modules:
                break
        else:
            sys.exit("live diagnosis never started")
        """
    )


def test_apply_has_a_keyword_for_each_flag():
    parameters = inspect.signature(rlpatch.apply).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert keywords == {flag for flag in FLAGS if "." not in flag}
    assert [keyword for keyword in keywords if f" {keyword}: " not in rlpatch.apply.__doc__] == []


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_the_keywords_types_match_the_patchs_options(patch):
    switch, options, unset = typing.get_args(typing.get_type_hints(rlpatch.apply)[patch.name])
    expected = {
        name: typing.Literal[option.choices] if option.choices else type(option.default)
        for name, option in patch.options.items()
    }
    assert (switch, unset) == (bool, type(None))
    assert typing.get_type_hints(options) == expected
    assert not options.__required_keys__


@pytest.mark.parametrize("flag", [*(patch.name for patch in PATCHES), *GENERAL])
def test_each_keyword_sets_its_own_flag(flag, tmp_path):
    value = {"dir": str(tmp_path / "runs"), "ignore": "group-size"}.get(flag, not FLAGS[flag].default)
    rlpatch.apply(**{flag: value})
    defaults = {name: option.default for name, option in FLAGS.items()} | {"dir": str(tmp_path / "rlpatch-runs")}
    assert session.current().settings.values == defaults | {flag: value}


def test_a_dotted_keyword_sets_an_option_and_an_unknown_one_gets_a_hint():
    rlpatch.apply(gc={"every": 20}, **{"gc.valve": 0})
    assert session.current().settings.options("gc") == {"every": 20, "deep_every": 500, "valve": 0}
    with pytest.raises(rlpatch.SettingsError, match="did you mean 'timing'"):
        rlpatch.apply(timming=False)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("gc={'every': 20}, verify={'every': 5}", None),
        ("gc=True, verify=True", None),
        ("strict=True", "turn `strict` off"),
        ("verify={'stop': True}", "the job would train and save"),
    ],
)
def test_with_a_trainer_of_unknown_shape_only_strict_or_a_dry_run_stops(shell, flags, error):
    shell.write("verl/__init__.py", "")
    shell.write("verl/version/version", "0.9.1")
    done = shell.python(f"import rlpatch; rlpatch.apply({flags})", status=1 if error else 0)
    assert (error or "warning: verify is unsupported") in done.stderr


def test_apply_twice_is_once_and_undo_restores():
    import torch.distributed as dist

    original = dist.broadcast
    assert rlpatch.status()["timing"].state == "disabled"
    rlpatch.apply()
    patched = dist.broadcast
    rlpatch.apply()
    assert dist.broadcast is patched is not original

    assert rlpatch.apply(autograd_leak=False)["autograd_leak"].state == "disabled"
    rlpatch.undo()
    assert dist.broadcast is original


def test_off_touches_nothing(monkeypatch):
    import torch.distributed as dist

    before = dict(vars(dist))
    monkeypatch.setenv("RLPATCH", "off")
    assert {outcome.reason for outcome in rlpatch.apply().values()} == {"RLPATCH=off"}
    assert vars(dist) == before


def test_phase_is_harmless_without_apply(tmp_path):
    with pytest.raises(KeyError), rlpatch.phase("reward"):
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_without_ray_a_process_and_its_forks_share_one_record(shell):
    shell.python(
        """
        import multiprocessing, time, rlpatch

        def work(name):
            with rlpatch.phase(name):
                time.sleep(0.05)

        rlpatch.apply(dir="runs")
        work("parent")
        child = multiprocessing.get_context("fork").Process(target=work, args=("child",))
        child.start()
        child.join()
        """
    )
    phases = [rank["phases"] for rank in status(shell.folder / "runs")["ranks"]]
    assert sorted(list(by_name) for by_name in phases) == [["child"], ["parent"]]
    assert min(seconds for by_name in phases for seconds in by_name.values()) >= 0.05


def test_a_second_run_never_overwrites_the_first(shell):
    script = "import sys, rlpatch\nrlpatch.apply(dir='runs')\nwith rlpatch.phase('{}'): pass"
    shell.python(script.format("first"))
    (first,) = (shell.folder / "runs").iterdir()
    before = first.read_bytes()
    shell.python(script.format("second"))

    assert first.read_bytes() == before
    newest = json.loads(shell.rlpatch("status", "runs", "--json").stdout)
    assert list(newest["ranks"][0]["phases"]) == ["second"]


def test_a_folder_that_cannot_be_made_costs_one_warning(shell):
    shell.write("file", "")
    script = """
        import time, rlpatch
        rlpatch.apply(dir="file/runs")
        for _ in range(9):
            with rlpatch.phase("reward"):
                time.sleep(0.1)
        """
    assert shell.python(script).stderr.count("warning: cannot write") == 1


def join_with(flags_of_rank):
    import os

    import torch.distributed as dist

    rlpatch.apply(**flags_of_rank[int(os.environ["RANK"])])
    dist.init_process_group("gloo")
    dist.barrier()
    return True


def test_ranks_that_agree_go_on_even_with_different_folders():
    assert fork_ranks(2, lambda: join_with([{"dir": "a"}, {"dir": "b"}])) == [True, True]


def test_ranks_that_disagree_stop_as_they_meet():
    with pytest.raises(RankFailedError, match=r"ranks disagree: rank \d on .* has autograd_leak=\w+, but rank \d"):
        fork_ranks(2, lambda: join_with([{}, {"autograd_leak": False}]))


@pytest.mark.parametrize("launcher", [(sys.executable, "-m", "rlpatch", "run", "--"), ()], ids=["rlpatch run", "apply"])
def test_the_ranks_of_one_torchrun_share_a_record(shell, launcher):
    script = shell.write(
        "train.py",
        """
        import rlpatch, torch.distributed as dist
        rlpatch.apply()
        dist.init_process_group("gloo")
        with rlpatch.phase("work"):
            dist.barrier()
        """,
    )
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    shell.run(*launcher, *torchrun, "--master-port=29731", script)
    assert [rank["rank"] for rank in status(shell.folder)["ranks"]] == [0, 1]
