"""Checks that imports run one way, tools -> core -> parallel -> kernels, and that no modules import in a cycle."""

import ast
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

LAYERS = ["kernels", "parallel", "core", "tools"]


def imported_names(path: Path) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            names |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return names


def find_faults(root: Path) -> list[str]:
    paths = (path for layer in LAYERS for path in (root / layer).rglob("*.py"))
    modules = {".".join(("stillhouse", *path.relative_to(root).with_suffix("").parts)): path for path in paths}
    graph = {module: imported_names(path) for module, path in modules.items()}
    faults = []
    for module, names in graph.items():
        above = tuple(f"stillhouse.{layer}" for layer in LAYERS[LAYERS.index(module.split(".")[1]) + 1 :])
        for name in sorted(names):
            if name.startswith(above):
                faults.append(f"{module} imports {name}, from a layer above it")
            elif name.split(".")[0] in ("", *LAYERS):
                faults.append(f"{module} imports {name}; use its name under stillhouse")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        faults.append(f"these import each other: {' <- '.join(error.args[1])}")
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])) or None)
