"""Checks that each folder imports only those before it in `ORDER`, and that no modules import in a cycle."""

import ast
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

LAYERS = ["kernels", "parallel", "core", "tools"]
ORDER = [
    "kernels",
    "parallel",
    "core.utils",
    "core.config",
    "core.model",
    "core.data",
    "core.checkpoint",
    "core.optim",
    "core.monitoring",
    "core.inference",
    "core.episodes",
    "core.rewards",
    "core.teacher",
    "core.objectives",
    "core.evaluation",
    "core.planning",
    "core.pruning",
    "core.quantization",
    "core.training",
    "core.comparison",
    "core.rollout",
    "core.build",
    "core.run",
    "core.commands",
    "core.api",
    "tools",
]


def imported_names(path: Path) -> set[str]:
    """Every dotted name that the file imports. `from a import b` gives `a` and `a.b`, since `b` may be a module."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            names.add(module)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return names


def import_graph(root: Path) -> dict[str, set[str]]:
    """What each module imports, by its name under `stillhouse`."""
    graph = {}
    for layer in LAYERS:
        for path in (root / layer).rglob("*.py"):
            parts = path.relative_to(root).with_suffix("").parts
            graph[".".join(["stillhouse", *parts])] = imported_names(path)
    return graph


def place_of(name: str) -> int | None:
    """The place in `ORDER` of the folder that holds a dotted name. None for other projects' names."""
    return next((place for place, folder in enumerate(ORDER) if f"{name}.".startswith(f"stillhouse.{folder}.")), None)


def find_faults(root: Path) -> list[str]:
    graph = import_graph(root)
    graph.pop("stillhouse.core.__init__", None)  # it is empty
    faults = []
    for module, names in graph.items():
        place = place_of(module)
        if place is None:
            faults.append(f"{module} is in no folder of ORDER")
            continue
        for name in sorted(names):
            if (place_of(name) or 0) > place:
                faults.append(f"{module} imports {name}, from a folder that comes after its own")
            elif name.startswith(".") or name.split(".")[0] in LAYERS:
                faults.append(f"{module} imports {name}; use its name under stillhouse")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        faults.append(f"these import each other: {' <- '.join(error.args[1])}")
    return faults


def main() -> None:
    """Checks the folder that the first argument names, or this checkout."""
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]
    if faults := find_faults(root):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
