import json

import pytest

from rlpatch.tools.cli import main


@pytest.fixture
def diagnosed(tmp_path, capsys):
    """What `rlpatch diagnose --json` says of a path, or of a file with this text or these bytes."""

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
    """The one line with which a command turns its input down."""

    def refused(*arguments):
        assert main(list(map(str, arguments))) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return refused
