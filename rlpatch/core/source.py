"""Find an installed package and read its functions' signatures from source, without importing it."""

import ast
import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from rlpatch.core.call import Parameters
from rlpatch.core.sites import Site, Upstream

Function = ast.FunctionDef | ast.AsyncFunctionDef
_NEWEST = Version("9999.dev0")


@dataclass(frozen=True)
class InstalledRelease:
    """The copy of an upstream package that an import would find."""

    upstream: Upstream
    folder: Path
    version: Version | None

    def __str__(self) -> str:
        return f"{self.upstream.distribution} {self.version or '(unknown version)'}"

    def expects(self, site: Site[Any]) -> bool:
        """Return whether this release should have the site's function. An unknown version counts as the newest."""
        return SpecifierSet(site.releases).contains((self.version or _NEWEST).base_version)

    def file_of(self, site: Site[Any]) -> Path | None:
        """Return the source file of the site's module, if this release has it."""
        subpackages = site.module.removeprefix(self.upstream.package).split(".")[1:]
        stem = self.folder.joinpath(*subpackages)
        return next((file for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()), None)

    def problem(self, site: Site[Any]) -> str | None:
        """Return why the site's function cannot be patched, or None if it can or this release should not have it."""
        if not self.expects(site):
            return None
        file = self.file_of(site)
        if file is None:
            # Between releases, modules come and go ahead of the version number.
            between_releases = (self.version or _NEWEST).is_prerelease
            return None if between_releases else f"{self} has no module {site.module}"
        parameters = declared_parameters(file, site.path)
        if parameters is None:
            return f"{self} has no {site.target}"
        return site.mismatch(parameters.names)


def find_release(upstream: Upstream) -> InstalledRelease | None:
    """Return the copy of the package that an import would find, or None if it is not installed."""
    top, *subpackages = upstream.package.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for location in (spec and spec.submodule_search_locations) or ():
        folder = Path(location, *subpackages)
        # A bare folder of that name, such as a checkout's root, also counts as a package to Python.
        if any(folder.glob("*.py")) and not (folder / "pyproject.toml").exists():
            return InstalledRelease(upstream, folder, _version(upstream, folder, Path(location).parent))
    return None


def _version(upstream: Upstream, folder: Path, path_entry: Path) -> Version | None:
    """Return the package's version, preferring what is stored beside this copy to any other copy's metadata."""
    try:
        if upstream.version_file and (folder / upstream.version_file).is_file():
            return Version((folder / upstream.version_file).read_text().strip())
        for distribution in importlib.metadata.distributions(name=upstream.distribution, path=[str(path_entry)]):
            return Version(distribution.version)
        return Version(importlib.metadata.version(upstream.distribution))
    except (importlib.metadata.PackageNotFoundError, InvalidVersion):
        return None


def declared_parameters(file: Path, path: list[str]) -> Parameters | None:
    """Return the parameters that the file declares for `Class.method` or `function`, or None if it has none such."""
    return _functions_in(file, file.stat().st_mtime_ns).get(".".join(path))


@functools.cache
def _functions_in(file: Path, _modified: int) -> dict[str, Parameters]:
    """Return the parameters of every function in the file. `_modified` only keeps the cache fresh."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:
        return {}
    return {name: _parameters(function) for name, function in _definitions(tree, "")}


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, Function]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _definitions(child, prefix)


def _parameters(function: Function) -> Parameters:
    spec = function.args
    positional = [argument.arg for argument in (*spec.posonlyargs, *spec.args)]
    keyword_only = [argument.arg for argument in spec.kwonlyargs]
    defaults = [*zip(reversed(positional), reversed(spec.defaults), strict=False)]
    return Parameters(
        positions={name: position for position, name in enumerate(positional)},
        names=frozenset(positional + keyword_only),
        defaults={
            name: default.value
            for name, default in (*defaults, *zip(keyword_only, spec.kw_defaults, strict=True))
            if isinstance(default, ast.Constant)
        },
    )
