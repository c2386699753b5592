"""A rehearsal writes only under its own folder, and reaches no network."""

import pytest

from rlpatch.tools.rehearsal import journal
from rlpatch.tools.rehearsal.launch import guard

START = """
import os, shutil, socket, sys
from pathlib import Path
from rlpatch.tools.rehearsal.launch import guard
sys.dont_write_bytecode = True
guard.install()
"""


@pytest.fixture
def guarded(shell):
    (shell.folder / "own").mkdir()
    shell.write("users/file", "theirs")
    log = shell.folder / "own/journal"
    variables = {guard.FOLDERS_VARIABLE: str(shell.folder / "own"), journal.FILE_VARIABLE: str(log)}

    def run(code, status):
        shell.python(START + code, status=status, **variables)
        assert {file.name: file.read_text() for file in (shell.folder / "users").iterdir()} == {"file": "theirs"}
        return [entry["what"] for entry in journal.read(log, "left_out")]

    return run


@pytest.mark.parametrize(
    "code",
    [
        "open('users/new', 'w')",
        "open('own/../users/file', 'a')",
        "os.remove('users/file')",
        "os.mkdir('users/new')",
        "os.rename('users/file', 'own/file')",
        "shutil.rmtree('users')",
        "os.truncate('users/file', 0)",
        "os.symlink('../users', 'own/link'); open('own/link/file', 'w')",
    ],
)
def test_a_change_outside_the_folder_is_refused_and_named(guarded, code):
    assert "outside the rehearsal's folder" in guarded(code, status=1)[0]


def test_a_job_that_writes_to_a_link_to_the_users_file_gets_a_copy(guarded, tmp_path):
    assert guarded("os.symlink('../users/file', 'own/file'); open('own/file', 'a').write('+')", status=0) == []
    assert (tmp_path / "own/file").read_text() == "theirs+"


@pytest.mark.parametrize(
    "event",
    [
        "'socket.getaddrinfo', 'logger.invalid', 443, 0, 0, 0",
        "'socket.connect', socket.socket(), ('192.0.2.1', 443)",
    ],
)
def test_another_host_is_refused_and_named(guarded, event):
    """Only Python's audit event is raised, so nothing would be sent even if the guard failed."""
    assert "The job tried to reach" in guarded(f"sys.audit({event})", status=1)[0]


def test_this_machine_can_be_reached(guarded):
    code = "server = socket.create_server(('127.0.0.1', 0)); socket.create_connection(server.getsockname())"
    assert guarded(code, status=0) == []
