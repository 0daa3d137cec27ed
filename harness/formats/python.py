"""Reading and editing Python source without running it. Edits keep comments and layout."""

import ast
import keyword
import re
import symtable
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Edit = tuple[ast.stmt | ast.expr | ast.alias, str]

TAKEN = {"run", "prepare", "self", "torch"}
"""Names that generated functions use. Their others start with an underscore."""


@dataclass(frozen=True)
class Statement:
    """A statement at the top of a file, with the global names that it sets and those that it reads."""

    node: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of odd escapes in other people's strings
        return ast.parse(source)


@lru_cache(maxsize=16)
def statements(source: str) -> list[Statement]:
    """Empty, if the source is not Python: whoever loads it will say why."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return [_statement(node) for node in parse(source).body]
    return []


def _statement(node: ast.stmt) -> Statement:
    top = symtable.symtable(ast.unparse(node), "statement", "exec")
    binds = {name.get_name() for name in top.get_symbols() if name.is_assigned() or name.is_imported()}
    return Statement(node, frozenset(binds), frozenset(_globals_read(top)))


def _globals_read(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (name.get_name() for name in scope.get_symbols() if name.is_referenced() and name.is_global())
    for inner in scope.get_children():
        yield from _globals_read(inner)


def defined(source: str) -> set[str]:
    return {name for statement in statements(source) for name in statement.binds}


def needed(body: list[Statement], names: Iterable[str]) -> list[Statement]:
    """The statements that these names depend on, in their order."""
    wanted = set(names)
    while more := {name for each in body if each.binds & wanted for name in each.reads} - wanted:
        wanted |= more
    return [each for each in body if each.binds & wanted]


def borrow(lender: str, source: str) -> str:
    """What `source` uses of `lender` and does not define itself."""
    used = {name for statement in statements(source) for name in statement.reads} - defined(source)
    return "\n".join(ast.unparse(statement.node) for statement in needed(statements(lender), used))


def function(source: str, name: str) -> ast.FunctionDef | None:
    found = [each.node for each in statements(source) if name in each.binds]
    return found[-1] if found and isinstance(found[-1], ast.FunctionDef) else None


def constant(source: str, name: str) -> Any:
    """The literal that is last assigned to `name`, or None."""
    for each in reversed(statements(source)):
        if name in each.binds and isinstance(each.node, ast.Assign):
            with suppress(ValueError):
                return ast.literal_eval(each.node.value)
    return None


def calculate(expression: ast.expr, values: dict[str, int]) -> Any:
    """The value of integer arithmetic, or None for anything else."""
    if all(map(_is_arithmetic, ast.walk(expression))):
        with suppress(NameError, ArithmeticError, TypeError, ValueError):
            return eval(ast.unparse(expression), {"__builtins__": {}}, values)
    return None


def _is_arithmetic(node: ast.AST) -> bool:
    """Powers and repeated tuples could take any time or memory."""
    match node:
        case ast.BinOp(ast.Constant(), ast.Pow() | ast.LShift(), ast.Constant(int(exponent))):
            return exponent <= 64
        case ast.BinOp(left, operator, right):
            return not any(isinstance(n, ast.Pow | ast.LShift | ast.Tuple) for n in (left, operator, right))
        case ast.Constant(value):
            return type(value) is int
    return isinstance(node, ast.UnaryOp | ast.Tuple | ast.Name | ast.operator | ast.unaryop | ast.Load)


def identifiers(texts: Iterable[str]) -> list[str]:
    """A distinct parameter name for each text."""
    names: list[str] = []
    for text in texts:
        name = re.sub(r"\W", "_", unicodedata.normalize("NFKC", text)).lstrip("_")
        name = name if name.isidentifier() else "input_" + re.sub(r"\W", "_", name, flags=re.ASCII)
        while name in names or name in TAKEN or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names


def quoted(text: str) -> str:
    """A string literal that shows its lines as they are, where one can."""
    if text.replace("\n", "").isprintable() and not text.endswith(("\\", "'", '"')):
        for quotes in ('"""', "'''"):
            if quotes not in text:
                return "r" * ("\\" in text) + quotes + text + quotes
    return repr(text)


def edited(source: str, edits: Iterable[Edit]) -> str:
    """With each node's text replaced. The nodes must not overlap."""
    lines = source.encode().split(b"\n")
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        assert node.end_lineno
        first, last = node.lineno - 1, node.end_lineno - 1
        line = lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [line]
    return b"\n".join(lines).decode()


def without_docstrings(source: str) -> str:
    """Less every string that stands as a statement. One that the syntax cannot do without becomes `...`."""
    lines = source.encode().split(b"\n")
    edits: list[Edit] = []
    bodies = (getattr(node, "body", None) for node in ast.walk(parse(source)))
    for block in (body for body in bodies if isinstance(body, list)):
        for node in block:
            match node:
                case ast.Expr(ast.Constant(str()), end_lineno=int(last), end_col_offset=end):
                    edits.append((node, "..." if node is block[-1] or lines[last - 1][end:].strip() else ""))
    return edited(source, edits)


def set_aside(source: str, names: Collection[str]) -> str:
    """With each global among `names` renamed to `their_NAME`, to make room for code that follows."""
    for name in sorted(defined(source).intersection(names)):
        new = f"their_{name}"
        source = set_aside(source, [new])
        source = edited(source, _renamings(parse(source), name, new, source.encode().split(b"\n")))
    return source


def _renamings(parent: ast.AST, old: str, new: str, lines: list[bytes]) -> Iterator[Edit]:
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.Name(id=name) if name == old:
                yield node, new
            case ast.alias(name=name, asname=asname) if (asname or name) == old:
                yield node, f"{name} as {new}"
            case ast.Global(names=names) if old in names:
                yield node, "global " + ", ".join(new if name == old else name for name in names)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if name == old:
                if not isinstance(parent, ast.ClassDef):
                    yield _name_in_header(node, lines[node.lineno - 1]), new
        hides = isinstance(node, Function) and any(
            isinstance(part, ast.arg) and part.arg == old for part in ast.walk(node.args)
        )
        if not hides:
            yield from _renamings(node, old, new, lines)


def _name_in_header(node: ast.FunctionDef | ast.ClassDef, line: bytes) -> ast.Name:
    found = re.search(rb"\b%s\b" % node.name.encode(), line)
    assert found
    return ast.Name(
        node.name,
        lineno=node.lineno,
        end_lineno=node.lineno,
        col_offset=found.start(),
        end_col_offset=found.end(),
    )


def joined(*parts: str, docstring: str = "") -> str:
    """One file from several, whose `__future__` imports go to the top."""
    source = "\n\n\n".join(part.rstrip() for part in parts if part.strip()) + "\n"
    futures = [
        node
        for node in parse(source).body
        if isinstance(node, ast.ImportFrom) and node.module == "__future__"
    ]
    top = [quoted(docstring)] * bool(docstring) + [ast.unparse(node) for node in futures]
    return "".join(f"{line}\n\n" for line in top) + edited(source, [(node, "") for node in futures])
