"""Maps the top-level folders into the one `stillhouse` namespace."""

from setuptools import find_namespace_packages, setup

FOLDERS = ["configs", "core", "kernels", "parallel", "tools"]

packages = find_namespace_packages(include=FOLDERS + [f"{name}.*" for name in FOLDERS], exclude=["*.__pycache__"])
setup(
    packages=[f"stillhouse.{name}" for name in packages],
    package_dir={f"stillhouse.{name}": name for name in FOLDERS},
    package_data={
        "stillhouse.configs": ["*.yaml"],
        "stillhouse.configs.data": ["*.jsonl", "*.md"],
        "stillhouse.core.comparison": ["*.html"],
    },
)
