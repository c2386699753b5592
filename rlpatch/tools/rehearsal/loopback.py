"""The environment in which Ray, gloo and the trainers stay on this machine."""

import os
import site
import sys
from collections.abc import Mapping
from pathlib import Path

_BELONGS_TO_A_REAL_JOB = ("RAY_", "RLPATCH", "_RLPATCH_", "CUDA_VISIBLE_DEVICES", "MASTER_", "RANK", "WORLD_SIZE")


def environment(scratch: Path, given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return `given` without a real job's variables, and with those that keep a job local. HOME is under `scratch`."""
    # Ray asks the cloud providers' metadata addresses where it runs, even with usage statistics off,
    # unless the home folder has this file.
    home = scratch / "home"
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    kept = {name: value for name, value in given.items() if not name.startswith(_BELONGS_TO_A_REAL_JOB)}
    return kept | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath))),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
        "GLOO_SOCKET_IFNAME": "lo",
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
        # The rest keeps a small machine responsive.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_DEDUP_LOGS": "0",
        "PYTHONUNBUFFERED": "1",
    }
