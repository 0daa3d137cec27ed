"""What an export imports, none of which may be ours."""

import ast
from typing import NamedTuple

from harness import ROOT
from harness.errors import InputError
from harness.formats import bundle, python
from harness.formats.glue import with_modules
from harness.formats.requirements import packages, requirements

OURS = {"kernel_search", "harness", "experiment_log", "isa_corpus"}
LAUNCHER = "cuda_launcher"


class Dependencies(NamedTuple):
    declared: list[str]
    undeclared: list[str]
    """Imports with no known distribution. A guess from the name could have pip install a stranger's."""


def self_contained(source: str) -> str:
    """A kernel in CUDA C++ is built and launched by `harness.cuda`, of which it gets a copy."""
    if (rewired := _rewired(source)) != source:
        launcher = (ROOT / "harness" / "cuda.py").read_text(encoding="utf-8")
        source = with_modules(python.joined(f"import {LAUNCHER}", rewired), {LAUNCHER: launcher})
    _refuse_ours("kernel", packages(source))
    return source


def _rewired(source: str) -> str:
    """With the copy imported in the place of `harness.cuda`, by the modules that it carries too."""
    copy = bundle.PREFIX + LAUNCHER
    edits: list[python.Edit] = [
        (node, python.quoted(new)) for node, text in bundle.carried(source) if (new := _rewired(text)) != text
    ]
    for node in (node for each in python.statements(source) for node in ast.walk(each.node)):
        match node:
            case ast.ImportFrom("harness.cuda", names):
                edits.append((node, ast.unparse(ast.ImportFrom(copy, names, 0))))
            case ast.ImportFrom("harness", [ast.alias("cuda", alias)]) | ast.Import(
                [ast.alias("harness.cuda", str() as alias)]
            ):
                edits.append((node, f"import {copy} as {alias or 'cuda'}"))
    return python.edited(source, edits)


def dependencies(kernel: str, target: str) -> Dependencies:
    """What a target imports inside a function, such as a baseline's library, a package does not need."""
    at_top = [each.node for each in python.statements(target)]
    imports = [ast.unparse(node) for node in at_top if isinstance(node, ast.Import | ast.ImportFrom)]
    _refuse_ours("target", of_target := packages("\n".join(imports)))
    needed = requirements({"torch", *of_target, *packages(kernel)})
    return Dependencies(
        declared=sorted({each for found in needed.values() for each in found}),
        undeclared=sorted(name for name, found in needed.items() if not found),
    )


def _refuse_ours(importer: str, imported: set[str]) -> None:
    if ours := imported & OURS:
        raise InputError(f"the {importer} imports {ours.pop()}, which an export must do without")
