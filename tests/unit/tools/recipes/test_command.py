"""`rlpatch recipe`, against a package that only prints what reached it."""

import json
import os
import re
import shlex

import pytest

from rlpatch.tools.cli import main
from rlpatch.tools.recipes import all_recipes, find_recipe
from tests.support import ROOT

each_recipe = pytest.mark.parametrize("recipe", all_recipes(), ids=lambda recipe: recipe.name)
AWKWARD = ["a='x y'", 'b="$(touch ran)"', "c=`touch ran`;*", "+d=[1, 2]", "~e", "f=naïve\nline", "g=", "h=${i}\\"]


@pytest.fixture
def echo(shell):
    """Put a verl on the path whose entry point prints its arguments and rlpatch's variables."""
    shell.write("site/verl/__init__.py", "")
    shell.write("site/verl/version/version", "0.9.1")
    shell.write(
        "site/verl/trainer/main_ppo.py",
        """
        import json, os, sys
        print(json.dumps([sys.argv[1:], {k: v for k, v in os.environ.items() if k.startswith("RLPATCH_")}]))
        sys.exit(int(os.environ.get("STATUS", 0)))
        """,
    )
    shell.environment["PYTHONPATH"] = os.pathsep.join((str(shell.folder / "site"), os.environ.get("PYTHONPATH", "")))
    return shell


def test_list_names_every_recipe_and_show_prints_its_file(capsys):
    assert main(["recipe", "list"]) == 0
    names = re.findall(r"^\S+", capsys.readouterr().out.partition("\n\n")[2], re.MULTILINE)
    assert main(["recipe", "list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert names == [recipe["name"] for recipe in listed]
    assert set(names) == {file.stem for file in ROOT.glob("recipes/*.sh")}
    assert {(recipe["trainer"], engine) for recipe in listed for engine in recipe["engines"]} == {
        ("verl", "vllm"),
        ("verl", "sglang"),
        ("skyrl", "vllm"),
    }
    assert main(["recipe", "show", "skyrl-starter"]) == 0
    assert capsys.readouterr().out == (ROOT / "recipes/skyrl-starter.sh").read_text()


@each_recipe
def test_every_setting_says_why_and_the_manual_lists_the_recipe(recipe):
    lines = recipe.file.read_text().partition("settings=(\n")[2].partition("\n)\n")[0].splitlines()
    assert len([line for line in lines if re.search(r"\S  # \S", line)]) == len(recipe.settings())
    assert "Never run on a GPU" in recipe.verified
    assert f"| `{recipe.name}` |" in (ROOT / "docs/recipes.md").read_text()


@pytest.mark.parametrize(
    ("recipe", "release"),
    [
        pytest.param(recipe, release, id=f"{recipe.name} {release}")
        for recipe in all_recipes()
        for release in recipe.releases
    ],
)
def test_check_passes_the_script_and_each_engines_command(recipe, release, tmp_path, capsys):
    files = [recipe.file]
    for engine in recipe.engines:
        assert main(["recipe", "run", recipe.name, "--engine", engine, "--dry-run"]) == 0
        files.append(tmp_path / f"{engine}.sh")
        files[-1].write_text(capsys.readouterr().out)
    for file in files:
        check = ["check", str(file), "--trainer", f"{recipe.trainer}=={release}", "--json"]
        assert main(check) == 0
        assert set(json.loads(capsys.readouterr().out)["settings"]) >= {"trainer.logger"}
        assert main([*check, "--patched"]) == 0
        assert [
            finding for finding in json.loads(capsys.readouterr().out)["findings"] if finding["severity"] != "note"
        ] == []


def test_overrides_arrive_last_and_as_given_with_options_among_them(echo):
    options = ("--disable", "pack", "verl-starter", *AWKWARD[:3], "--set=overlap.bucket_size=7", *AWKWARD[3:])
    arguments, variables = json.loads(echo.rlpatch("recipe", "run", *options, "--", "--cfg", "job", "--").stdout)
    settings = find_recipe("verl-starter").settings()
    assert [word.partition("=")[0] for word in arguments[: len(settings)]] == [s.partition("=")[0] for s in settings]
    assert arguments[len(settings) :] == [*AWKWARD, "--cfg", "job", "--"]
    assert (variables["RLPATCH_OVERLAP_BUCKET_SIZE"], variables["RLPATCH_PACK"]) == ("7", "False")
    assert not (echo.folder / "ran").exists()


def test_a_saved_script_and_a_pasted_dry_run_do_the_same_as_run(echo):
    words = ("recipe", "run", "verl-deepseek-16b", *AWKWARD)
    expected, _ = json.loads(echo.rlpatch(*words).stdout)
    saved = echo.write("mine.sh", echo.rlpatch("recipe", "show", "verl-deepseek-16b").stdout)
    assert json.loads(echo.run("bash", saved, *AWKWARD).stdout)[0] == expected
    assert json.loads(echo.run("bash", "-c", echo.rlpatch(*words, "--dry-run").stdout).stdout)[0] == expected


def test_the_status_is_the_trainers_and_the_log_is_kept(echo):
    echo.rlpatch("recipe", "run", "verl-starter", "--engine", "sglang", "--log", "a.log", status=7, STATUS="7")
    assert json.loads((echo.folder / "a.log").read_text())[0][-1] == "actor_rollout_ref.rollout.name=sglang"


def test_it_warns_of_missing_data_and_of_another_release(echo):
    def warnings(*overrides):
        return re.findall(r"warning: (.*)", echo.rlpatch("recipe", "run", "verl-starter", *overrides).stderr)

    (missing,) = warnings("++data.train_files=mine.parquet")
    assert missing.endswith("gsm8k/test.parquet is missing. To write it: rlpatch recipe data gsm8k")
    echo.write("home/data/rlpatch/gsm8k/test.parquet", "")
    echo.write("site/verl/version/version", "0.7.1")
    assert "verl-starter was written for verl 0.9.1 or 0.8.0, and this is verl 0.7.1" in warnings("data.train_files=a")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: list|show|run|data"),
        ("shw", "did you mean 'show'?"),
        ("show", "required: NAME"),
        ("show ../cli/__init__", "unknown recipe"),
        ("run verl-startr", "did you mean 'verl-starter'?"),
        ("run verl-starter a=b --dryrun", "did you mean '--dry-run'?"),
        ("run verl-starter --dry-run --disable pakc", "did you mean 'pack'?"),
        ("run skyrl-starter --engine sglang", "the choices are vllm"),
        ("run skyrl-starter", "needs skyrl 0.5.0 or 0.4.0 or 0.3.0, which is not installed"),
        ("data gsm8", "did you mean 'gsm8k'?"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys, monkeypatch):
    monkeypatch.setattr("rlpatch.tools.cli.recipe.find_release", lambda _: None)
    assert main(["recipe", *shlex.split(words)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
