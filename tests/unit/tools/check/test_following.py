"""Launches that are hard to reach, or that are for a fork or an older release, and configs that other output splits."""

import pprint

import pytest

from tests.unit.tools.check.launches import ACTOR, script

VERL = "--trainer=verl==0.9.1"
WRAPPED = {
    "sbatch": "sbatch <<'JOB'\n#!/bin/bash\nLAUNCHJOB\n",
    "expanded": 'N=8\nbash <<EOF\necho "it\'s \\$HOME"\nLAUNCH_NEOF\n',
    "piped": "cat <<'EOF' | sbatch --parsable\nLAUNCHEOF\n",
    "written": 'cat > "$TMP/job.sh" <<\'EOF\'\nLAUNCHEOF\nsbatch --time=60 "$TMP/job.sh"\n',
    "variable": "BODY=$(cat <<'END'\nLAUNCHEND\n)\nsrun -n1 bash -lc \"$BODY\"\n",
    "read": "read -r -d '' BODY <<'END'\nLAUNCHEND\neval \"$BODY\"\n",
    "container": "docker exec -i trainer bash -s <<'EOF'\nLAUNCHEOF\n",
    "wrap": "sbatch --wrap='LAUNCH'\n",
    "prefix": 'P=$(cat .where)\n"${P}"LAUNCH',
}


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize(("micro", "status"), [(3, 1), (2, 0)])
def test_a_wrapped_launch_is_followed(check, name, micro, status):
    launch = script("fsdp", f"{ACTOR}.ppo_micro_batch_size_per_gpu={micro}")
    text = WRAPPED[name].replace("LAUNCH_N", launch.replace("per_node=8", "per_node=$N")).replace("LAUNCH", launch)
    result = check(text, VERL)
    assert (result.status, result.settings["trainer.n_gpus_per_node"]) == (status, 8)
    for finding in result.found("batch-sizes"):
        assert "ppo_micro_batch_size_per_gpu=3" in text.split("\n")[finding["line"] - 1]


@pytest.mark.parametrize("text", ["cat <<'EOF'\nLAUNCHEOF\n", "cat > notes.txt <<'EOF'\nLAUNCHEOF\n", "./train\n"])
def test_a_file_without_a_launch_that_runs_never_looks_clean(check, text):
    result = check(text.replace("LAUNCH", script("fsdp")), VERL)
    assert result.status == 2
    assert "could be followed" in result.complaint


OWN_KEYS = "data.page_limit=7 crawler.depth=2 crawler.agent=ours"


@pytest.fixture
def installed(monkeypatch):
    """Make the newest supported release of each trainer count as installed."""
    from dataclasses import replace

    from packaging.version import Version

    from rlpatch.tools.check import releases

    def newest(trainer):
        return replace(releases._nearest(trainer, Version({"verl": "0.9.1"}.get(trainer, "0.5.0"))), origin="installed")

    monkeypatch.setattr(releases, "_installed", newest)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("text", "status"),
    [
        (script("fsdp", OWN_KEYS), 0),
        ("pip install -e .\n" + script("fsdp", "crawler.depth=2"), 0),
        (script("fsdp", "crawler.depth=2"), 1),
        (script("fsdp", "trainer.total_epoch=3 trainer.save_frq=3 trainer.test_frq=3"), 1),
        (script("fsdp", f"{OWN_KEYS} {ACTOR}.ppo_mini_batch_size=128"), 0),
        (script("fsdp", f"{ACTOR}.fsdp_config.grad_offload=False {ACTOR}.ppo_mini_batch_size=128"), 0),
        (script("skyrl", f"{OWN_KEYS} +trainer.policy.ours=1"), 0),
    ],
    ids=["own keys", "own install", "one key", "slips", "its defaults", "old verl", "SkyRL with Hydra"],
)
def test_a_fork_or_an_old_release_gets_no_error(check, text, status):
    result = check(text)
    assert result.status == status
    assert result.found("unknown-key")


@pytest.mark.usefixtures("installed")
def test_a_release_that_is_named_is_believed(check):
    assert check(script("fsdp", OWN_KEYS), VERL).status == 1


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(("engines", "rules"), [(8, []), (2, ["parallel-sizes"])])
def test_the_older_skyrl_package_is_read_by_its_own_keys(check, engines, rules):
    text = script("skyrl", "generator.backend=vllm generator.inference_engine_tensor_parallel_size=1")
    text = text.replace("skyrl.train", "skyrl_train").replace(
        "inference_engine.num_engines=8", f"num_inference_engines={engines}"
    )
    result = check(text)
    assert (result.status, result.rules("warning")) == (0, rules)


OURS, THEIRS = "(TaskRunner pid=4) ", "(WorkerDict pid=9) "
CONFIG = {
    "actor_rollout_ref": {
        "actor": {"ppo_max_token_len_per_gpu": 900, "use_dynamic_bsz": True, "betas": list(range(30)), "x": {"y": 1}},
        "model": {"path": "a long name " * 9, "use_remove_padding": True},
    },
    "data": {"max_prompt_length": 512, "max_response_length": 512, "train_batch_size": 1024},
}


@pytest.mark.parametrize(
    ("prefix", "glued"),
    [
        (OURS, f"{OURS}a.py:3: UserWarning: no critic\n{OURS}  use_critic=need_critic(config),\n"),
        (OURS, f"{THEIRS}{{'loaded': 1,\n{THEIRS} 'done': 2}}"),
        (OURS, f"\n{OURS} 45%|####   | 9/20 [00:01<00:01, 9.1it/s]"),
        ("", "Filtering prompts:  10%|#  | 1/10\n  warnings.warn(\n"),
    ],
)
def test_a_printed_config_is_read_past_other_output_at_any_line(check, prefix, glued):
    lines = [prefix + line for line in pprint.pformat(CONFIG).split("\n")]
    clean = check("\n".join(lines), VERL, name="a.log")
    assert clean.rules("error").count("token-budget") == 1
    assert check("\n".join(lines).replace(" ", "\xa0"), VERL, name="a.log").settings == clean.settings
    for place in (at for at, line in enumerate(lines) if prefix or line.endswith(",")):
        text = "\n".join([*lines[:place], lines[place] + glued, *lines[place + 1 :]])
        assert check(text, VERL, name="a.log").settings == clean.settings
