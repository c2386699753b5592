"""Messages go through the logger `rlpatch`, and reach standard error whatever a trainer does to `logging`."""

import io
import logging
import sys

import pytest

from rlpatch.core import messages

DEFAULT_OUTPUT = "rlpatch: 100% done\nrlpatch: warning: careful\nrlpatch: error: broken\n"
SCRIPT = """
import logging, logging.config, sys
{before}
from rlpatch.core import messages
{after}
messages.tell("100% done")
messages.warn_once("topic", "careful")
messages.tell("error: broken")
"""
ROOT_TO_STDOUT = {
    "version": 1,
    "handlers": {"console": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}},
    "root": {"level": "INFO", "handlers": ["console"]},
}


def test_a_users_handler_gets_each_message_with_its_level(caplog, capsys, monkeypatch):
    logger = logging.getLogger("rlpatch")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers])
    logger.addHandler(caplog.handler)
    messages.tell("100% done")
    messages.warn_once("topic", "careful")
    messages.warn_once("topic", "careful")
    messages.tell("error: broken")

    assert capsys.readouterr().err == DEFAULT_OUTPUT
    assert [(record.name, record.levelname, record.getMessage()) for record in caplog.records] == [
        ("rlpatch", "INFO", "100% done"),
        ("rlpatch", "WARNING", "careful"),
        ("rlpatch", "ERROR", "broken"),
    ]


@pytest.mark.parametrize(
    "configure",
    [
        "logging.basicConfig(level=logging.ERROR, stream=sys.stdout, force=True)",
        f"logging.config.dictConfig({ROOT_TO_STDOUT})",  # which disables the existing loggers
        f"logging.config.dictConfig({ROOT_TO_STDOUT | {'disable_existing_loggers': False}})",
        "logging.config.dictConfig({'version': 1, 'loggers': {'rlpatch': {'level': 'INFO'}}})",
    ],
    ids=["basicConfig", "dictConfig", "Hydra's default", "a level only"],
)
def test_reconfiguring_logging_neither_loses_nor_repeats_a_message(shell, configure):
    done = shell.python(SCRIPT.format(before="", after=configure))
    assert (done.stdout, done.stderr) == ("", DEFAULT_OUTPUT)


@pytest.mark.parametrize(
    ("before", "after", "output"),
    [
        ("logging.getLogger('rlpatch').setLevel('ERROR')", "", "rlpatch: error: broken\n"),
        ("", "logging.getLogger('rlpatch').setLevel('ERROR')", "rlpatch: error: broken\n"),
        ("", "logging.getLogger('rlpatch').disabled = True", ""),
    ],
)
def test_the_user_can_silence_the_logger(shell, before, after, output):
    assert shell.python(SCRIPT.format(before=before, after=after)).stderr == output


def test_a_muted_block_hides_the_jobs_output_but_not_ours(capsys, caplog):
    with messages.muted(), messages.muted():
        print("the job's print")
        messages.warn_once("topic", "careful")
        logging.getLogger("job").warning("hidden")
    logging.getLogger("job").warning("shown")

    assert capsys.readouterr() == ("", "rlpatch: warning: careful\n")
    assert [record.getMessage() for record in caplog.records if record.name == "job"] == ["shown"]


def test_a_missing_or_closed_stream_raises_nothing_and_the_next_one_is_used(monkeypatch):
    closed, working = io.StringIO(), io.StringIO()
    closed.close()
    for stream in (None, closed, working):
        monkeypatch.setattr(sys, "stderr", stream)
        messages.tell("hello")
    assert working.getvalue() == "rlpatch: hello\n"
