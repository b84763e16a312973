"""Who may import whom."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BELOW = {
    "manifests": set(),
    "core": {"manifests"},
    "runner": {"core", "manifests"},
    "api": {"runner", "core", "manifests"},
    "cli": {"api", "runner", "core", "manifests"},
}


def imports(folder):
    """Each file with each dotted name that it imports, at any depth."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((str(path.relative_to(ROOT)), prefix + alias.name) for alias in node.names)


def layer(name):
    package, part, *_ = *name.split("."), None
    return (part if part in BELOW else "api") if package == "autotune" else None


@pytest.mark.parametrize("folder", BELOW)
def test_a_layer_imports_only_those_below_it_and_by_absolute_names(folder):
    allowed = BELOW[folder] | {folder, None}
    found = {(path, name) for path, name in imports(folder) if name[0] == "." or layer(name) not in allowed}
    assert found <= {("api/__main__.py", "autotune.cli.main.main")}  # `python -m autotune`


def test_manifests_never_imports_jax():
    assert not [found for found in imports("manifests") if found[1].startswith("jax")]


def test_nothing_uses_the_private_modules_of_jax():
    paths = [path for folder in (*BELOW, "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert paths
    assert not [path for path in paths if b"jax._src" in path.read_bytes()]
    assert not [found for folder in BELOW for found in imports(folder) if "._src" in found[1]]
