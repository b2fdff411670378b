"""The networks and the plants use no private name of a library, which any release of it may remove."""

import ast
import re
from pathlib import Path

import pytest

import wcnn


def list_owned_names(tree):
    """Return the names that a module's own code defines or assigns, but not the overrides of a base class."""
    nodes = list(ast.walk(tree))
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assigned = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    inherited = {node.attr for node in attributes if ast.unparse(node.value) == "super()"}
    return (functions | assigned) - inherited


@pytest.mark.parametrize("package", ["networks", "plants"])
def test_package_uses_no_private_name_of_another_module(package):
    paths = sorted((Path(wcnn.__file__).parent / package).rglob("*.py"))
    assert paths
    for path in paths:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                used.update(re.findall(r"\w+", ast.unparse(node)))
        private = {name for name in used if re.match(r"_[^_]", name)}
        assert private <= list_owned_names(tree), path
