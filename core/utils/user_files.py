"""Runs a user's Python file as a module, wherever it lies and whatever it is called."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class _Loaded(NamedTuple):
    source: bytes
    module: ModuleType


_loaded: dict[Path, _Loaded] = {}


def load_file(path: Path, again: bool = False) -> ModuleType:
    """Returns the file as a module. It is run only once, unless it has been edited since or `again` is set."""
    path = path.expanduser().resolve()
    source = path.read_bytes()
    known = _loaded.get(path)
    if known is not None and known.source == source and not again:
        return known.module
    name = _module_name(path)
    is_imported = known is None and name in sys.modules  # by a neighbour, or by the calling program
    module = sys.modules[name] if is_imported else _run(name, path, source)
    _loaded[path] = _Loaded(source, module)
    return module


def was_loaded(module: ModuleType | None) -> bool:
    return any(known.module is module for known in _loaded.values())


def search_last(folder: Path) -> None:
    """Lets imports find the folder's files, though never in place of an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _module_name(path: Path) -> str:
    """Returns the name under which `import` finds the file, so that other processes can unpickle what it defines.

    If that name leads to another module, as for `math.py`, the file gets one of its own.
    """
    parts = [path.stem]
    root = path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        parts.insert(0, root.name)
        root = root.parent
    search_last(root)
    search_last(path.parent)
    top_file = path if len(parts) == 1 else root / parts[0] / "__init__.py"
    if not any("." in part for part in parts) and origin_of(parts[0]) == top_file:
        return ".".join(parts)
    return f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def origin_of(module: str) -> Path | None:
    """Returns the file of a top-level module, or of one that has been imported. Finding it runs nothing."""
    if module in sys.modules:
        origin = getattr(sys.modules[module], "__file__", None)
    else:
        spec = importlib.util.find_spec(module)
        origin = spec.origin if spec is not None and spec.has_location else None
    return Path(origin).resolve() if origin else None


def _run(name: str, path: Path, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses and pickle look it up there
    sys.path.insert(0, str(path.parent))  # while it runs its neighbours come first, as a script's do
    try:
        # Not the loader, whose bytecode cache misses an edit within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        _loaded.pop(path, None)
        raise
    finally:
        sys.path.remove(str(path.parent))
    return module
