"""Modules that import one another, carried as strings in one file."""

import ast
from collections.abc import Collection, Iterator

from harness.formats.python import Edit, edited, statements

PREFIX = "bundled_"
"""Keeps a task's `utils` from hiding anyone else's."""


def redirected(source: str, modules: Collection[str]) -> str:
    """With its imports of these modules pointing at the bundled ones."""
    return edited(source, _redirections(source, modules))


def _redirections(source: str, modules: Collection[str]) -> Iterator[Edit]:
    for node in _imports(source):
        if isinstance(node, ast.ImportFrom) and node.module:
            if node.module in modules:
                yield node, ast.unparse(ast.ImportFrom(PREFIX + node.module, node.names, 0))
        elif any(alias.name in modules for alias in node.names):
            names = [
                ast.alias(PREFIX + alias.name, alias.asname or alias.name) if alias.name in modules else alias
                for alias in node.names
            ]
            yield node, ast.unparse(ast.Import(names))


def load_order(source: str, modules: dict[str, str]) -> list[str]:
    """The modules that redirected source needs, each after those that it imports."""
    order: list[str] = []
    seen: set[str] = set()

    def visit(text: str) -> None:
        for name in (name.removeprefix(PREFIX) for name in imported(text) if name.startswith(PREFIX)):
            if name in modules and name not in seen:
                seen.add(name)
                visit(modules[name])
                order.append(name)

    visit(source)
    return order


def carried(source: str) -> Iterator[tuple[ast.Constant, str]]:
    """The string of each module that the file carries, and its text."""
    for each in statements(source):
        match each.node:
            case ast.Assign([ast.Name(name)], ast.Dict(_, texts)) if name.endswith("_MODULES"):
                for node in texts:
                    if isinstance(node, ast.Constant) and isinstance(node.value, str):
                        yield node, node.value


def imported(source: str) -> Iterator[str]:
    for node in _imports(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif node.module:
            yield node.module


def _imports(source: str) -> list[ast.Import | ast.ImportFrom]:
    nodes = (node for statement in statements(source) for node in ast.walk(statement.node))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
