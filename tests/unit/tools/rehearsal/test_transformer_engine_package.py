"""Where a rehearsal gets Transformer Engine if the environment has none."""

import os
import sys
import zipfile

import pytest

from rlpatch.core.errors import RlpatchError
from rlpatch.tools.rehearsal.cpu import transformer_engine


@pytest.fixture
def wheels(monkeypatch, tmp_path):
    """Return the only folder in which pip looks. The user's cache is empty."""
    (folder := tmp_path / "wheels").mkdir()
    kept = {name: value for name, value in os.environ.items() if name != transformer_engine.FOLDER_VARIABLE}
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder, "XDG_CACHE_HOME": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
        kept[name] = str(value)
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.setitem(sys.modules, transformer_engine.PACKAGE, None)
    return folder


def test_it_is_fetched_once_into_the_cache_and_stays_off_this_processs_path(wheels, tmp_path):
    name = "transformer_engine-2.16.1"
    with zipfile.ZipFile(file := wheels / f"{name}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("transformer_engine/__init__.py", "")
        wheel.writestr(
            f"{name}.dist-info/METADATA", "Metadata-Version: 2.1\nName: transformer_engine\nVersion: 2.16.1\n"
        )
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}.dist-info/RECORD", "")
    folder = tmp_path / "cache/rlpatch/transformer-engine-2.16.1"
    for _ in range(2):
        transformer_engine.provide()
        assert os.environ.pop(transformer_engine.FOLDER_VARIABLE) == str(folder)
        file.unlink(missing_ok=True)
    assert (folder / "transformer_engine/__init__.py").exists()
    assert str(folder) not in sys.path


def test_without_a_package_index_the_error_gives_the_command(wheels):
    with pytest.raises(RlpatchError, match=r"pip install .* --target \S+ transformer-engine=="):
        transformer_engine.provide()
