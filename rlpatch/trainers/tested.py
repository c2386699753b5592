"""The releases that rlpatch's tests run on. Any other is still patched wherever its functions have the same shape."""

from packaging.version import Version

TESTED = {  # oldest first
    "verl": ("0.5.0", "0.6.1", "0.7.1", "0.8.0", "0.9.1"),
    "skyrl": ("0.3.0", "0.4.0", "0.5.0"),
}


def untested(distribution: str, version: Version | None) -> str | None:
    """Return a warning if this is a trainer's release that is not on the list, or else None."""
    known = TESTED.get(distribution)
    if known is None or version in [Version(release) for release in known]:
        return None
    which = f"{distribution} {version}" if version else f"this {distribution}, whose version is unknown"
    return f"rlpatch has not been tested on {which}, only on {', '.join(known)}."
