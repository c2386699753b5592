"""Every package that rlpatch imports is declared, or comes with the trainer that it patches."""

import ast
import re
import sys

from tests.support import ROOT

# These are imported only beside a trainer, or on demand. Requiring them could move the versions that a trainer pins.
FROM_THE_TRAINER = {
    *("verl", "skyrl", "skyrl_gym", "megatron", "ray", "torch", "triton", "tensordict", "transfer_queue"),
    *("transformers", "tokenizers", "huggingface_hub", "safetensors", "pyarrow", "PIL", "tensorboard", "vllm"),
}
IMPORT_NAMES = {"hydra-core": "hydra", "pyyaml": "yaml"}


def imported_packages():
    for file in (ROOT / "rlpatch").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    listed = (ROOT / "pyproject.toml").read_text().partition("\ndependencies = [")[2].partition("\n]")[0]
    names = re.findall(r'^ +"([\w-]+)', listed, re.MULTILINE)
    declared = {IMPORT_NAMES.get(name, name.replace("-", "_")) for name in names}
    assert set(imported_packages()) - sys.stdlib_module_names - FROM_THE_TRAINER - declared == {"rlpatch"}
