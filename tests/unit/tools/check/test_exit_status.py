"""A script that hides its trainer's crash. Bash runs each one too, with a trainer that fails."""

import os
import subprocess

import pytest

from tests.unit.tools.check.launches import script

PIPE, TRAILING = "masked-by-pipe", "masked-by-trailing-command"
SCRIPTS = {
    "RUN": [],
    "RUN 2>&1 | tee log": [PIPE],
    "set -e\nRUN |& tee log": [PIPE],
    "set -euo pipefail\nRUN | tee log\necho done": [],
    "set -o pipefail\nRUN | tee log": [],
    "set -o pipefail\nRUN | tee log\necho done": [TRAILING],
    "set -o pipefail\nset +o pipefail\nRUN | tee log": [PIPE],
    "RUN | tee log\necho done": [PIPE, TRAILING],
    "RUN | tee log\nexit ${PIPESTATUS[0]}": [],
    "RUN > >(tee log) 2>&1": [],
    "RUN > log 2>&1\necho done": [TRAILING],
    "set -e\nRUN\necho done": [],
    "set -e\nRUN || true": [TRAILING],
    "RUN && echo done": [],
    "RUN || exit 1\necho done": [],
    "RUN\nstatus=$?\necho done\nexit $status": [],
    "RUN\nif [ $? -ne 0 ]; then exit 3; fi\necho done": [],
    "if RUN; then echo good; else echo bad; fi": [TRAILING],
    "if ! RUN; then exit 1; fi\necho done": [],
    "exec RUN\necho done": [],
    "RUN\nexit 0": [TRAILING],
    "main() {\n RUN\n echo done\n}\nmain": [TRAILING],
    "set -e\nmain() {\n RUN\n echo done\n}\nmain": [],
    "{ RUN; } 2>&1 | tee log": [PIPE],
    "trap 'echo cleaning' EXIT\nRUN": [],
    "RUN &\nwait $!": [],
    'c="RUN |& tee log"\neval $c\nexit ${PIPESTATUS[0]}': [PIPE],
    'c="RUN |& tee log"\nset -o pipefail\neval $c\nstatus=$?\necho done\nexit $status': [],
}


@pytest.mark.parametrize("template", SCRIPTS)
def test_a_crash_is_called_hidden_exactly_when_bash_hides_it(check, tmp_path, template):
    result = check(template.replace("RUN", "python3 -m verl.trainer.main_ppo trainer.nnodes=1"))
    assert [rule for rule in result.rules("warning") if rule.startswith("masked")] == SCRIPTS[template]
    (tmp_path / "python3").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "python3").chmod(0o755)
    ran = subprocess.run(["bash", "train.sh"], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, capture_output=True)
    assert (ran.returncode == 0) == bool(SCRIPTS[template])


@pytest.mark.parametrize("gap", ["\n", " \\\n\n", " \\\n  # a comment\n", " \\ \n"], ids=repr)
def test_settings_after_a_broken_continuation_are_reported(check, gap):
    whole = script("fsdp", "trainer.save_freq=5")
    broken = whole.replace(" \\\n  trainer.save_freq", f"{gap}  trainer.save_freq")
    assert not check(whole).found("broken-continuation")
    result = check(broken)
    (finding,) = result.found("broken-continuation")
    assert (finding["keys"], finding["line"]) == (["trainer.save_freq"], broken.count("\n"))
    assert "trainer.save_freq" not in result.settings
