import json
import sys

import pytest

import rlpatch
from rlpatch.tools.rehearsal.ranks import RankFailedError, fork_ranks
from tests.support import status


def test_importing_and_applying_import_nothing_heavy(shell):
    shell.python(
        """
        import sys, rlpatch, rlpatch.tools.cli
        states = {name: outcome.state for name, outcome in rlpatch.apply().items() if outcome.state != "pending"}
        assert not states, states
        heavy = {"torch", "ray", "verl", "skyrl", "megatron", "numpy", "rlpatch.tools.rehearsal"} & set(sys.modules)
        assert not heavy, heavy
        """
    )
    assert not (shell.folder / "rlpatch-runs").exists()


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
    assert sorted(list(each) for each in phases) == [["child"], ["parent"]]
    assert min(seconds for each in phases for seconds in each.values()) >= 0.05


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
