"""Tell what kind of file this is, and read the launches in it."""

import re
from dataclasses import replace

from rlpatch.config.launch import CheckError, Contents, Form
from rlpatch.tools.check.readers import commands, logs, nemo, prose
from rlpatch.tools.check.readers.script import read_script
from rlpatch.tools.check.readers.source import Source
from rlpatch.tools.check.readers.yaml_file import read_config
from rlpatch.trainers.verl.job import WORKERS

_SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".zsh")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_SECTION = re.compile(rf'^[ \t]*"?({WORKERS}|generator)"?:', re.M)
_YAML_LINE = re.compile(r"""\s*(---|\{|- \S|["']?[\w.-]+["']?:(\s|$))""")
NOTHING = "found no verl, SkyRL, Megatron-LM or NeMo launch in it: give a script, a YAML config, overrides or a log"


def read(source: Source) -> Contents:
    """Return a file's launches, trying it as a log, a config, bare overrides, a script, and prose around a script.

    Raise `CheckError`, with the likeliest cause, if it is none of those.
    """
    text, suffix = source.text, source.path.suffix.lower()
    lines = [line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    if not lines:
        raise CheckError("it is empty")
    is_script = suffix in _SHELL_SUFFIXES or bool(re.match(r"\s*#!.*sh\b", text))
    if not is_script and (launch := logs.read_log(text) or nemo.read_python(text)):
        return Contents([launch])
    source.must_be_small()
    is_config = suffix in _CONFIG_SUFFIXES
    if not is_script and (is_config or _YAML_LINE.match(lines[0]) or _SECTION.search(text)):
        for block in [*prose.fenced_blocks(text), text]:
            contents = read_config(replace(source, text=block), strict=is_config and block is text)
            if contents.launches:
                return contents
    if words := commands.bare_words(text):
        launch = commands.read_arguments(words, source, Form.FRAGMENT)
        if launch.trainer:
            return Contents([launch])
    if is_script:
        return read_script(source)
    for script in prose.scripts_in(text):
        try:
            contents = read_script(source, script)
        except CheckError:
            continue
        if contents.launches:
            return contents
    if re.match(r"\s*(set -|export |\w+=)", lines[0]):
        return read_script(source)  # for its syntax error
    if _SECTION.search(text):
        read_config(source, strict=True)  # for its syntax error
    raise CheckError(NOTHING)
