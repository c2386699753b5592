"""Configs, logs, files as editors save them, and bad files."""

import json
import pprint

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlpatch.config.launch import flatten
from rlpatch.tools.cli import main
from tests.unit.tools.check.launches import ACTOR, VERL, script

PIN = "--trainer=verl==0.9.1"
FAULTY = script("fsdp", f"{ACTOR}.ppo_micro_batch_size_per_gpu=3")
RUN = "python3 -m verl.trainer.main_ppo"
CONFIG = {
    "actor_rollout_ref": {
        "actor": {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 4096},
        "rollout": {"name": "vllm"},
    },
    "data": {"max_prompt_length": 1024, "max_response_length": 8192},
}
PRINTED = pprint.pformat(CONFIG, width=60).split("\n")
OVERRIDES = [f"{key}={value}" for key, value in flatten(CONFIG).items()]
COMMAND = " \\\n    ".join([RUN, *OVERRIDES])
FORMS = {
    "config.yaml": yaml.safe_dump(CONFIG),
    "config.json": json.dumps(CONFIG, indent="\t"),
    "config": yaml.safe_dump(CONFIG),
    "hydra.yaml": "defaults:\n  - ppo_trainer\n  - _self_\n" + yaml.safe_dump(CONFIG),
    "wandb.yaml": yaml.safe_dump({key: {"value": section} for key, section in CONFIG.items()}),
    "overrides.txt": "{}\n# short\n{} \\\n {}\n{} {}".format(*OVERRIDES),
    "overrides.yaml": yaml.safe_dump(OVERRIDES),
    "plain.log": "\n".join(["starting", *PRINTED, "step:1"]),
    "ray.log": "\n".join(f"\x1b[36m(TaskRunner pid=7)\x1b[0m {line}\n(Worker pid=8) noise" for line in PRINTED),
    "job.yaml": f"envs:\n  N: 4096\nrun: |\n  {COMMAND.replace('4096', '$N')}\n",
    "config.md": f"My config:\n```yaml\n{yaml.safe_dump(CONFIG)}```\n",
    "copied.yaml": yaml.safe_dump(CONFIG).replace(": ", ":\xa0"),
    "floats.yaml": yaml.safe_dump(CONFIG).replace("4096", "4096.0"),
    "report.md": f"It's crashing (why?):\n\n```bash\n$ {COMMAND}\n```\n",
}
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "latin-1": lambda text: f"{text}\n# caf\xe9".encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_finding_and_its_line(check, name):
    result = check(FORMS[name].encode(), PIN, name=name)
    (finding,) = result.found("token-budget")
    assert result.rules("error") == ["token-budget"]
    assert "ppo_max_token_len_per_gpu" in FORMS[name].split("\n")[finding["line"] - 1]
    assert result.settings[f"{ACTOR}.ppo_max_token_len_per_gpu"] == 4096


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", ["train.sh", "config.yaml", "overrides.txt", "ray.log"])
def test_the_way_a_file_was_saved_does_not_matter(check, name, how):
    text = FORMS.get(name, FAULTY)
    clean, saved = check(text.encode(), PIN, name=name), check(SAVED[how](text), PIN, name=name)
    assert (saved.status, saved.settings, saved.data["findings"]) == (1, clean.settings, clean.data["findings"])


def test_a_quoted_size_in_a_config_is_told_to_lose_its_quotes(check):
    (finding,) = check(FORMS["config.yaml"].replace("4096", '"4096"'), PIN, name="config.yaml").found("bad-value")
    assert (finding["severity"], finding["fix"]) == ("error", "Write a number, without quotes.")


def test_a_script_with_crlf_is_told_that_bash_cannot_run_it(check):
    assert "CRLF" in check(SAVED["crlf"](FAULTY)).data["remarks"][0]["text"]


def test_a_scripts_own_config_is_put_under_its_overrides(check, tmp_path):
    (tmp_path / "mine.yaml").write_text(FORMS["hydra.yaml"])
    launch = f"{RUN} --config-path=$PWD --config-name=mine"
    assert check(launch, PIN).rules("error") == ["token-budget"]
    assert check(f"{launch} data.max_response_length=2048", PIN).rules("error") == []


def test_skyrls_and_megatrons_logs_are_read(check):
    prefix = "(skyrl_entrypoint pid=7) "
    config = "trainer:\n  train_batch_size: 64\n  policy_mini_batch_size: 24\ngenerator:\n  n_samples_per_prompt: 4"
    start = f"{prefix}2026-01-01 10:00:00.000 | INFO | skyrl.train.entrypoints.main_base:_setup_trainer:9 - "
    assert check(start + config.replace("\n", f"\n{prefix}"), name="a.log").found("batch-sizes")[0]["line"] == 3
    arguments = "  global_batch_size ..... 24\n  micro_batch_size ...... 2\n  world_size ............ 8\n"
    log = f"------ arguments ------\n{arguments}------ end of arguments ------\n"
    assert check(log, name="b.log").found("batch-sizes")[0]["line"] == 2


def test_a_checkout_around_the_script_gives_the_keys(check, tmp_path):
    folder = tmp_path / "verl/trainer/config"
    folder.mkdir(parents=True)
    (folder / "ppo_trainer.yaml").write_text("trainer:\n  only_in_this_fork: 1\n")
    assert not check(f"{RUN} trainer.only_in_this_fork=2").found("unknown-key")
    assert check(f"{RUN} trainer.only_in_this_fork=2", PIN).found("unknown-key")


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 30))
BAD = [
    ("a.sh", f"{RUN} a.b='1\n", "line 1: shell syntax error: this quote is never closed"),
    ("a.sh", f"x=1\nif [ -n $x ]; then\n{RUN}\n", "line 2: shell syntax error"),
    ("a.sh", f"{RUN}\nfi\n", "line 2: shell syntax error"),
    ("a.sh", f"x=1\n\n{RUN} a.b=${{x\n", "line 3: shell syntax error"),
    ("a.sh", "f() { f; f; }; f", "loops or nests too far"),
    ("a.sh", "echo " + "$(" * 5000 + ")" * 5000, "loops or nests too far"),
    ("a.sh", "", "it is empty"),
    ("a.sh", "\x7fELF\0\0", "not a text file"),
    ("a.sh", "echo\n" * 100_000, "too large"),
    ("a.yaml", ALIASES, "YAML aliases"),
    ("a.yaml", MERGES, "YAML aliases"),
    ("a.yaml", "a: &a [*a]", "YAML aliases"),
    ("a.yaml", "a: " + "[" * 5000, "nested too deeply"),
    ("a.yaml", "trainer:\n  a: 1\n b: 2\n", "line 3: YAML syntax error"),
    ("config", "actor_rollout_ref:\n\tactor: 1\n", "line 2: YAML syntax error"),
    ("a.yaml", "colour: blue\n", "found no verl"),
    ("a.txt", "Dear team, it's broken.\n", "found no verl"),
    ("a.log", "\n".join(PRINTED[:2]), "line 1: the config that verl printed here is cut short"),
]


@pytest.mark.parametrize(("name", "text", "cause"), BAD, ids=[f"{n}-{case[2]}" for n, case in enumerate(BAD)])
def test_a_bad_file_gets_one_line_that_names_the_cause(check, name, text, cause):
    result = check(text.encode(), name=name)
    assert (result.status, result.complaint.count("\n")) == (2, 1)
    assert result.complaint.startswith(f"rlpatch: error: {name}: ")
    assert cause in result.complaint


@pytest.mark.parametrize(
    "start",
    ["a=xx\n" + "a=$a$a\n" * 60, "a=(x)\n" + 'a=("${a[@]}" "${a[@]}")\n' * 30, "a=$((9**9**9))\n", "a=a; a=$((a))\n"],
)
def test_a_value_that_grows_without_bound_is_unknown(check, start):
    assert check(f"{start}{RUN} trainer.nnodes=2 a.a=$a").settings == {"trainer.nnodes": 2}


def test_one_bad_file_does_not_hide_the_others(tmp_path, capsys):
    (tmp_path / "good.sh").write_text(FAULTY)
    assert main(["check", "missing.sh", ".", "good.sh"]) == 2
    out, err = capsys.readouterr()
    assert "[batch-sizes]" in out
    assert ["No such file" in err, "Is a directory" in err] == [True, True]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--trainer=verk==0.9.1", "did you mean 'verl'"),
        ("--trainer=verl==new", "such as verl==0.9.1"),
        ("--env=X", "NAME=VALUE"),
    ],
)
def test_a_bad_option_names_the_cause(check, option, cause):
    result = check(FAULTY, option)
    assert (result.status, cause in result.complaint) == (2, True)


def test_nothing_in_a_file_is_run(check, tmp_path):
    (tmp_path / "other.sh").write_text("touch ran\n")
    ways = "touch ran; x=$(touch ran); y=`touch ran`; eval 'touch ran'\n"
    ways += ". ./other.sh; bash other.sh; cat <(touch ran) > ran"
    assert check(f"{ways}\n{RUN} trainer.nnodes=$((x[$(touch ran)]))").data["launches"]
    tag = "trainer:\n  n_gpus_per_node: !!python/object/apply:os.system [touch ran]\n"
    assert check(tag, name="a.yaml").data["launches"]
    python = "import nemo\nn = open('ran', 'w')\nTrainer(devices=open('ran', 'w').write('x') + 1)\n"
    assert check(python, name="a.py").data["launches"]
    assert check("{'actor_rollout_ref': open('ran', 'w')}", name="a.log").data["launches"]
    assert not (tmp_path / "ran").exists()


def test_escape_codes_in_a_file_do_not_reach_the_terminal(tmp_path, capsys):
    (tmp_path / "a.sh").write_text(f"source '\x1b[2Jx'\n{RUN} '\x1b[2J'")
    main(["check", "a.sh", PIN])
    out = capsys.readouterr().out
    assert ("\x1b" in out, "\\x1b[2J" in out) == (False, True)


PIECES = [
    *"\"'`(){}[]$\\;&|<>#=\n ,:-*~+",
    "$(",
    "${",
    "$((",
    "<<E\n",
    "if ",
    "fi",
    "for ",
    "case ",
    " in ",
    "null",
    "0",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["train.sh", *FORMS]), st.lists(st.tuples(st.floats(0, 1), st.sampled_from(PIECES)), max_size=4))
def test_a_damaged_file_never_causes_a_traceback(check, name, damage):
    text = FORMS.get(name, FAULTY)
    for place, piece in damage:
        at = int(place * len(text))
        text = text[:at] + piece + text[at + 1 :]
    result = check(text.encode(), PIN, name=name)
    assert result.status == (int(bool(result.rules("error"))) if result.data and result.data["launches"] else 2)


@pytest.mark.parametrize(
    "value",
    ["0", "-1", "null", "''", "1.5", "abc", "~nobody-here/x", "[1]", "{a:1}", "true", "1" + "0" * 400, "'${x}'"],
)
def test_no_value_of_any_key_causes_a_traceback(check, value):
    for key in (word.partition("=")[0] for word in VERL.split()):
        assert check(script("megatron", f'"{key}={value}"'), PIN).status in (0, 1)
