"""The version: a release number and a hash of the package's files, as in `0.2.0+src1f0c9a7b3d52`.

Ranks compare it to learn whether they run the same code. A git commit could not tell them that: source archives and
Ray's `py_modules` carry no history, and an editable install changes after its metadata is written.

The build backend runs this file by itself, so it imports nothing from rlpatch.
"""

import hashlib
import os

RELEASE = "0.2.0"
_SOURCE_SUFFIXES = (".py", ".json", ".html", ".sh")


def hash_sources(package: str) -> str:
    """Return a hash of the source files under this folder that is the same wherever and however they are installed."""
    digest = hashlib.sha256()
    for folder, subfolders, files in os.walk(package):
        # Hidden files and folders are editors' and notebooks' leftovers.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__pycache__")))
        for name in sorted(files):
            if name.startswith(".") or not name.endswith(_SOURCE_SUFFIXES):
                continue
            path = os.path.join(folder, name)
            try:
                with open(path, "rb") as file:
                    content = file.read().replace(b"\r\n", b"\n")  # git may convert line endings on checkout
            except OSError:  # a dangling link, or a checkout in progress, must not fail the import
                continue
            digest.update(b"%s\0%s\0" % (os.fsencode(path.removeprefix(package)), content))
    return digest.hexdigest()[:12]


# Computed at import, so that it describes the code that this process has loaded, even if the checkout moves on.
__version__ = f"{RELEASE}+src{hash_sources(os.path.dirname(os.path.abspath(__file__)))}"
