import json

import pytest

from rlpatch.tools.cli import main


@pytest.fixture
def diagnosed(tmp_path, capsys):
    """Return a function that gives `rlpatch diagnose --json` of a path, or of a file with some text or bytes."""

    def diagnosed(content, *options):
        if isinstance(content, (str, bytes)):
            (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
            content = tmp_path / "log"
        code = main(["diagnose", "--json", str(content), *options])
        out, err = capsys.readouterr()
        assert not err
        result = json.loads(out)
        assert code == (result["verdict"] == "faults")
        return result

    return diagnosed


@pytest.fixture
def refused(capsys):
    """Return a function that runs a command, checks that it refuses its input, and gives the one-line error."""

    def refused(*arguments):
        assert main(list(map(str, arguments))) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return refused
