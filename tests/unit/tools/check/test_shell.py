"""Scripts are read as bash would run them. Bash itself gives the right answer, with a fake `python3`."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlpatch.config.values import parse
from rlpatch.tools.check.shell.arithmetic import calculate

RUN = "python3 -m verl.trainer.main_ppo"
SCRIPTS = {
    "defaults": 'A=${A:-4}; B=; : ${C:=7}; RUN a.a=$A a.b=${B:-5} a.c=$C a.d=x${B-6} a.e=${A:+yes} a.f="${D:-"x y"}"',
    "nested defaults": 'B=2; RUN a.a=${A:-${B:-3}} a.b="${L:-["x","y"]}" a.c=${M:-$((B * 4))}',
    "arithmetic": "a=3; b=$((a * (1024 + 1) / 2)); ((a++)); let c=a*2; RUN a.a=$a a.b=$b a.c=$c a.d=$(((a + c) % 5))",
    "more arithmetic": "n=5; ((n += 2)); declare -i m=n*2; RUN a.a=$((n > 4 ? 1 : 2)) a.b=$m a.c=$[n+1] a.d=$((2**10))",
    "expr": "n=4; RUN a.a=$(expr $n \\* 2) a.b=`expr $n + 1` a.c=$(echo k=v | cut -f2 -d=)",
    "arrays": 'A=(a.a=1\n # a comment\n "a.b=x y"); A+=(a.c=3); B=(); RUN "${A[@]}" "${B[@]}" a.n=${#A[@]} x${A[0]}',
    "array elements": "A=(1 2 3); i=2; RUN a.a=${A[1]} a.b=${A[$i]} a.c=${A[-1]} a.d=$A",
    "continuations": "RUN \\\n  a.a=1 \\\n\ta.b=2\\\n3 `# why` \\\n a.c=4",
    "a string of options": 'O="a.a=1 \\\n a.b=2"; O="$O a.c=3"; O+=" a.d=4"; RUN $O',
    "quotes": """RUN a.a="'x'" 'a.b=[1,2]' a.c=\\"q\\" a.d="\\$HOME" a.e=['u','v'] a.f='a#b' a.g=b#c # a.h=1""",
    "edits": "p=org/Model-7B.x; RUN a.a=${p##*/} a.b=${p%.*} a.c=${p/7/8} a.d=${p:4:5} a.e=${p,,} a.f=${#p}",
    "if": 'n=2; if [ $n -gt 4 ]; then v=a; elif [[ $n == 2 && -n "$n" ]]; then v=b; else v=c; fi; RUN a.a=$v',
    "and or": "n=1; [ $n = 2 ] && v=a || v=b; test -z $n || w=c; ! false && x=d; RUN a.a=$v a.b=$w a.c=$x",
    "case": "m=qwen7b; case $m in\n llama*) v=1;;\n q*b|x) v=2;;\n *) v=3;;\nesac; RUN a.a=$v",
    "for": 'O=; for k in a b; do O="$O a.$k=1"; done; RUN $O',
    "while": "i=0; while [ $i -lt 3 ]; do i=$((i + 1)); done; until ((i > 5)); do ((i++)); done; RUN a.a=$i",
    "functions": 'v=1; f() { local v=2; shift; RUN a.a=$v a.b=$1 "${@:2}"; }; f x y a.c=3',
    "locals end": "v=1; function f { local v=2; w=3; }; f; RUN a.a=$v a.b=$w",
    "tilde": "HOME=/h; a=~/x; RUN a.a=$a a.b=${B:-~/y}",
    "subshells": "v=1; (v=2); { w=3; }; v=4 true; RUN a.a=$v a.b=$w",
    "a prefix is not seen by its own command": "v=1; v=2 RUN a.a=$v",
    "eval": 'c="RUN a.a=1"; c="$c a.b=2"; eval $c',
    "bash -c": "export v=3; w=4; bash -c 'RUN a.a=$v a.b=${w:-5}'",
    "a command in an array": 'C=(RUN a.a=1); exec "${C[@]}" a.b=2',
    "here-documents": "cat > /dev/null <<EOF\nRUN a.a=9 it's\nEOF\nRUN a.a=1 2>&1 < /dev/null",
    "the last one wins": "RUN a.a=1 a.a=2",
    "set and unset": "v=1; unset v; set -- x y; RUN a.a=${v:-2} a.b=$2 a.c=$#",
    "an empty array under set -u": 'set -u; A=(); B=(a.b=1); RUN a.a=1 ${A[@]+"${A[@]}"} ${B[@]+"${B[@]}"}',
    "another IFS": 'A=(1 2); IFS=,; v="[${A[*]}]"; IFS=$\'\\n\\t\'; w="x y"; RUN a.a=$v a.b=$w',
    "a quoted pattern": 'v=1; [[ abc == "a*" ]] && v=2; [[ abc == "a"* ]] && w=3; RUN a.a=$v a.b=$w',
    "source": "echo > /dev/null; source ./common.sh; RUN a.a=$SHARED",
}
# The right value is too much work to find, so it must be unknown and never a wrong one.
BEYOND_US = {
    "a command's output": "RUN a.a=$(echo 12 | wc -c)",
    "a file test": "v=1; if [ -d / ]; then v=2; fi; RUN a.a=$v",
    "a command's status": "v=1; if ls /nowhere 2> /dev/null; then v=2; fi; RUN a.a=$v",
    "a regular expression": "v=1; [[ abc =~ ^a(b|x) ]] && v=2; RUN a.a=$v",
    "an associative array": "declare -A m=([x]=1 [y]=2); RUN a.a=${m[y]}",
    "an element that is set": "A=(1 2); A[0]=5; RUN a.a=${A[0]}",
    "indirection": "x=5; n=x; RUN a.a=${!n}",
    "read": "v=1; read -r v <<< 7; RUN a.a=$v",
    "read into an array": "v=(1); IFS=, read -ra v <<< 7,8; RUN a.a=${v[0]}",
    "printf -v": "v=1; printf -v v %d 7; RUN a.a=$v",
    "a counting loop": "v=0; for ((i = 0; i < 3; i++)); do v=$((v + 1)); done; RUN a.a=$v",
    "a loop over a range": "v=0; for i in {1..3}; do v=$((v + 1)); done; RUN a.a=$v",
    "a loop over output": "v=0; for i in $(seq 3); do ((v += 2)); done; RUN a.a=$v",
    "a loop over lines": "v=0; while read -r x; do v=$((v + 1)); done <<< $'a\\nb\\nc'; RUN a.a=$v",
    "a long loop": "v=0; while ((v < 1000)); do ((v++)); done; RUN a.a=$v",
    "octal": "RUN a.a=$((010 + 1))",
    "two assignments in one": "v=1; ((w = 2, v = 5)); RUN a.a=$v",
    "an assignment inside a sum": "v=1; : $((v += 4)); RUN a.a=$v",
    "an escape": "RUN a.a=$'x\\x41'",
}


@pytest.fixture
def bash(tmp_path):
    (tmp_path / "common.sh").write_text("SHARED=${SHARED:-11}\n")
    (tmp_path / "python3").write_text('#!/bin/sh\nshift 2\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python3").chmod(0o755)

    def bash(text):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        printed = subprocess.run(["bash", "-c", text], env=variables, text=True, capture_output=True, check=True).stdout
        return {key: parse(value) for key, _, value in (line.partition("=") for line in printed.splitlines())}

    return bash


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_settings_are_those_that_bash_passes(check, bash, name):
    text = SCRIPTS[name].replace("RUN", RUN)
    assert check(text).settings == bash(text) != {}


@pytest.mark.parametrize("name", BEYOND_US)
def test_a_value_is_unknown_or_right(check, bash, name):
    text = BEYOND_US[name].replace("RUN", RUN)
    (launch,) = check(text).data["launches"]
    assert launch["unknown"] == ["a.a"] or launch["settings"] == bash(text)


def _joined(parts):
    return st.builds("({} {} {})".format, parts, st.sampled_from([*"+-*/%<", ">=", "==", "&&", "||"]), parts)


@given(st.recursive(st.integers(-99, 4096).map(str), _joined, max_leaves=6))
def test_arithmetic_agrees_with_bash(expression):
    printed = subprocess.run(["bash", "-c", f"echo $(({expression}))"], text=True, capture_output=True).stdout
    assert calculate(expression, lambda _: None) == (int(printed) if printed else None)


@pytest.mark.parametrize(
    "launcher",
    [
        "uv run --isolated --extra vllm --env-file .env python -m verl.trainer.main_ppo",
        "uv run -m verl.trainer.main_ppo",
        "torchrun --nproc_per_node=8 -m verl.trainer.main_ppo",
        "ray job submit --address=$ADDRESS --no-wait --working-dir . -- python3 -m verl.trainer.main_ppo",
        "PYTHONUNBUFFERED=1 srun --overlap -w $HEAD python3 -u verl/trainer/main_ppo.py",
        "nohup env A=1 /opt/env/bin/python3.11 -m verl.trainer.main_ppo",
        "time $PYTHON -m verl.trainer.main_ppo",
        "python -m rlpatch run --log train.log -- python -m verl.trainer.main_ppo",
        "docker run --rm -m 64g -e A=1 image python3 -m verl.trainer.main_ppo",
        "apptainer exec --nv image.sif python3 -m verl.trainer.main_ppo",
    ],
)
def test_the_trainer_is_found_behind_a_launcher(check, launcher):
    result = check(f"{launcher} trainer.nnodes=2 trainer.my_own=1", "--trainer=verl==0.9.1")
    assert result.settings == {"trainer.nnodes": 2, "trainer.my_own": 1}
    assert [finding["severity"] for finding in result.found("unknown-key")] == ["error"]


@pytest.mark.parametrize(
    "value", ["$FROM_OUTSIDE", "$1", "$(nvidia-smi -L | wc -l)", "${SLURM_GPUS_ON_NODE:-3}", "$((OUTSIDE * 3))"]
)
def test_an_unknown_value_causes_no_error(check, value):
    fixed = "actor_rollout_ref.rollout.name=vllm actor_rollout_ref.actor.use_dynamic_bsz=True"
    assert check(f"{RUN} {fixed} trainer.n_gpus_per_node=3", "--trainer=verl==0.9.1").status == 1
    result = check(f"{RUN} {fixed} trainer.n_gpus_per_node={value}", "--trainer=verl==0.9.1")
    assert (result.status, result.data["launches"][0]["unknown"]) == (0, ["trainer.n_gpus_per_node"])


def test_variables_and_arguments_can_be_given(check):
    text = 'for A in "$@"; do K=$(echo $A | cut -f1 -d=); export "$K"="${A:${#K}+1}"; done\n'
    text += f"{RUN} a.a=$X a.b=${{Y:-1}}"
    assert check(text, "--env", "X=3", "--args", "Y=4").settings == {"a.a": 3, "a.b": 4}


def test_a_ray_jobs_variables_come_from_its_runtime_env(check, tmp_path):
    (tmp_path / "env.yaml").write_text("env_vars:\n  CUDA_DEVICE_MAX_CONNECTIONS: '1'\n")
    pin, job = "--trainer=verl==0.9.1", f"-- {RUN} trainer.nnodes=1"
    assert check(f"ray job submit --runtime-env=env.yaml {job}", pin).found("max-connections")
    assert not check(f"export CUDA_DEVICE_MAX_CONNECTIONS=1\nray job submit {job}", pin).found("max-connections")


def test_each_launch_of_a_sweep_is_checked(check):
    launches = check(f"for n in 1 2; do {RUN} trainer.nnodes=$n; done").data["launches"]
    assert [launch["settings"]["trainer.nnodes"] for launch in launches] == [1, 2]
