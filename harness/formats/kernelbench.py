"""KernelBench: a problem file defines `Model`, and an answer `ModelNew`."""

import ast
from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.formats import python
from harness.formats.glue import ANSWER_NAMES, KERNEL_NAMES, TARGET_NAMES, portable, render
from harness.formats.origin import Origin
from harness.formats.probe import Problem, Sizes, probe
from harness.target import Target

PARTS = ("Model", "get_inputs", "get_init_inputs")
HELPERS = {"_get_inputs", "_get_init_inputs", "_skeleton", "_tensors", "_build"}


def is_problem(source: str) -> bool:
    names = python.defined(source) if any(part in source for part in PARTS) else set()
    return not names.isdisjoint(PARTS) and names.isdisjoint({"SHAPES", "make_inputs"})


def read_problem(path: Path, source: str, timeout: float) -> Target:
    subject = f"the KernelBench problem {path}"
    if missing := [name for name in PARTS if name not in python.defined(source)]:
        raise InputError(f"{subject} does not define {' or '.join(missing)}")
    source = python.set_aside(portable(source), TARGET_NAMES | HELPERS)
    body = python.statements(source)
    sizes = _sizes(body)
    built_with = [
        n for n in sizes if any(n in each.reads for each in python.needed(body, ["get_init_inputs"]))
    ]
    draft = python.joined(source, *(_resized(body, getter, sizes) for getter in PARTS[1:]))
    found = probe("problem", subject, (draft, sizes, built_with), Problem, timeout)

    paths = [weight.path for weight in found.weights]
    inputs = python.identifiers(found.arguments + paths)
    name_of = dict(zip(paths, inputs[len(found.arguments) :], strict=True))
    origin = Origin(
        format="kernelbench",
        inputs=inputs,
        constants=list(name_of.values()),
        copies={inputs[index]: f"{inputs[index]}.clone()" for index in found.changed},
        weights={name: path for path, name in name_of.items()},
        sizes={
            size: f"{name_of[path]}.shape[{dimension}]"
            for size, (path, dimension) in found.readings.items()
            if size in found.shrunk
        },
    )
    glue = render(
        "kernelbench_target",
        origin=origin,
        shape={name: sizes[name] for name in found.shrunk},
        shrunk=found.shrunk,
        get_inputs=_resized(body, "get_inputs", found.shrunk),
        get_init_inputs=_resized(body, "get_init_inputs", origin.sizes),
        buffers=[name_of[weight.path] for weight in found.weights if not weight.is_parameter],
        unvaried=[inputs[index] for index in found.structured],
        library_calls=found.library_calls,
    )
    return Target(name=path.stem, source=python.joined(source, glue, docstring="A KernelBench problem."))


def _sizes(body: list[python.Statement]) -> Sizes:
    """The globals that are plain numbers, and that the model knows only through its arguments."""
    values: dict[str, Any] = {}
    for each in body:
        values |= dict.fromkeys(sorted(each.binds))
        if isinstance(each.node, ast.Assign) and (value := python.calculate(each.node.value, {})):
            for target in each.node.targets:
                if isinstance(target, ast.Name):
                    values[target.id] = value
                elif isinstance(target, ast.Tuple) and isinstance(value, tuple):
                    values |= dict(zip(map(ast.unparse, target.elts), value, strict=False))
    pinned = {name for each in python.needed(body, ["Model"]) for name in each.reads}
    pinned |= {name for each in body if each.reads for name in each.binds}
    return {
        name: value
        for name, value in values.items()
        if name.isidentifier() and name not in pinned and _is_size(value)
    }


def _is_size(value: object) -> bool:
    return all(type(part) is int for part in (value if isinstance(value, tuple) else [value]))


def _resized(body: list[python.Statement], getter: str, sizes: Collection[str]) -> str:
    """The getter again, with these sizes as parameters, and whatever follows from them worked out anew."""
    steps = [each for each in python.needed(body, [getter]) if not each.binds.intersection(sizes)]
    moved = set(sizes)
    while more := {name for each in steps if each.reads & moved for name in each.binds} - moved:
        moved |= more
    nodes = [each.node for each in steps if each.binds & moved]
    if (
        nodes
        and isinstance(last := nodes[-1], ast.FunctionDef)
        and last.name == getter
        and not last.args.args
    ):
        nodes[-1:] = last.body[bool(ast.get_docstring(last)) :]
    else:
        nodes += ast.parse(f"return {getter}()").body
    header = ast.parse(f"def _{getter}({', '.join(sizes)}): pass").body[0]
    assert isinstance(header, ast.FunctionDef)
    header.body = nodes
    return ast.unparse(header)


def read_answer(target: Target, origin: Origin, source: str) -> str:
    source = python.set_aside(source, KERNEL_NAMES | ANSWER_NAMES | HELPERS)
    kernel = python.joined(source, render("kernelbench_kernel", origin=origin))
    # KernelBench runs an answer among the problem's globals.
    return python.joined(python.borrow(target.source, kernel), kernel) if origin.format else kernel


def write_answer(target: Target, origin: Origin, source: str) -> tuple[str, str]:
    model = python.borrow(target.source, "Model") if origin.format else ""
    own = {name for each in python.statements(model) if not _is_import(each) for name in each.binds}
    source = python.set_aside(source, ANSWER_NAMES | own - KERNEL_NAMES)
    model = python.set_aside(model, KERNEL_NAMES)
    glue = render("kernelbench_answer", origin=origin, prepares="prepare" in python.defined(source))
    # KernelBench's static check takes the words "pass" and "except" in a docstring for statements.
    return "model_new.py", python.joined(*map(python.without_docstrings, (source, model)), glue)


def _is_import(statement: python.Statement) -> bool:
    return isinstance(statement.node, ast.Import | ast.ImportFrom)
