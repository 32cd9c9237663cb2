"""Imports follow the layers with no cycle, and every directory of code is packaged."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
# A module belongs to the layer with the longest matching name, and may import that layer and earlier ones.
# "udfs" stands for the topics, which may not import each other.
LAYERS = """version common genomics udfs.core udfs.stats udfs.intervals udfs.features udfs.models udfs
    store.engine store.errors store.tokenizer store.statements store.format store.samples store.write store.catalog
    store.export store ingest plots api jobs demo console cli""".split()  # noqa: SIM905
MAX_FILES_PER_DIRECTORY = 22
PATH_BY_MODULE = {
    f"{package}.{path.stem}".removesuffix(".__init__"): path
    for package in PACKAGES
    for path in ROOT.joinpath(*package.split(".")[1:]).glob("*.py")
}


def get_layer(module):
    """The index of a module's layer, and its topic if it has one."""
    name = module.removeprefix("epiduck.") + "."
    layer = max((layer for layer in LAYERS if name.startswith(layer + ".")), key=len, default=None)
    return LAYERS.index(layer) if layer else len(LAYERS), name.split(".")[1] if layer == "udfs" else None


def find_imports(module):
    imported = set()
    for node in ast.walk(ast.parse(PATH_BY_MODULE[module].read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            imported.update(name if name in PATH_BY_MODULE else node.module for name in names)
    return imported & PATH_BY_MODULE.keys()


def test_imports_follow_the_layers():
    violations = []
    for module in PATH_BY_MODULE:
        layer, topic = get_layer(module)
        for imported in find_imports(module):
            imported_layer, imported_topic = get_layer(imported)
            if imported_layer > layer or (topic and imported_topic not in (None, topic)):
                violations.append((module, imported))
    assert violations == []


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: find_imports(module) for module in PATH_BY_MODULE}).static_order()
    assert set(order) == PATH_BY_MODULE.keys()


def test_every_package_is_listed():
    top_level = [path.parent for path in ROOT.glob("*/__init__.py")]
    directories = {path.parent for directory in top_level for path in directory.rglob("*.py")}
    assert {".".join(["epiduck", *path.relative_to(ROOT).parts]) for path in directories} == set(PACKAGES[1:])


def test_no_directory_is_overfull():
    paths = [*PATH_BY_MODULE.values(), *(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    counts = Counter(path.parent for path in paths if path.name != "__init__.py")
    assert {directory: count for directory, count in counts.items() if count > MAX_FILES_PER_DIRECTORY} == {}


def test_connecting_imports_no_heavy_library(tmp_path):
    program = "import sys, epiduck; epiduck.connect(sys.argv[1]).close(); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    assert {"numba", "pandas", "scipy", "sklearn", "matplotlib"}.isdisjoint(process.stdout.split())
