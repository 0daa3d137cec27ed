"""The files of a package that pip can install."""

import json
from pathlib import Path
from typing import Any

from harness import ROOT
from harness.errors import InputError
from harness.signature import PlainForm, TensorForm
from kernel_search.export.imports import dependencies
from kernel_search.export.names import identifier
from kernel_search.export.outputs import output_rules
from kernel_search.export.rendering import render
from kernel_search.export.shipped.guards import Guards, from_json
from kernel_search.export.subject import Subject

COPIED = [*sorted(Path(__file__).with_name("shipped").glob("[!_]*.py")), ROOT / "harness/child/compare.py"]
TAKEN = {"prepare", "why_fallback", "kernel", "target", *(file.stem for file in COPIED), "name"}
"""What the package holds besides its operation, and an attribute of torch's namespaces."""
SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}


def package_name(subject: Subject) -> str:
    return f"{identifier(subject.target.name.lower()).rstrip('_')}_kernel"


def package_contents(subject: Subject, kernel: str) -> tuple[dict[str, str], list[str]]:
    """Its files, and notes on what its user must add."""
    package, description = package_name(subject), _describe(subject)
    values = {
        "subject": subject,
        "package": package,
        "name": description["name"],
        "inputs": list(subject.parameters.values()),
        "constants": [subject.parameters[name] for name in subject.constants],
        "others": [short for name, short in subject.parameters.items() if name not in subject.constants],
    }
    guards = Guards(from_json(call["arguments"]) for call in description["verified"])
    needs = dependencies(kernel, subject.target.source)
    files = {
        "README.md": render("README.md", families=guards.families, **values),
        "pyproject.toml": render("pyproject.toml", dependencies=needs.declared, **values),
        f"{package}/__init__.py": render("__init__.py", **values),
        f"{package}/kernel.py": kernel,
        f"{package}/target.py": render("target.py", **values),
        **{f"{package}/{file.name}": file.read_text(encoding="utf-8") for file in COPIED},
        f"{package}/operator.json": json.dumps(description, indent=1) + "\n",
        f"{package}/evidence.json": subject.evidence.model_dump_json(indent=1) + "\n",
    }
    return files, [
        f"It imports {name}, which no distribution here provides: add one to pyproject.toml."
        for name in needs.undeclared
    ]


def _describe(subject: Subject) -> dict[str, Any]:
    interface, calls, evidence = subject.signature.interface, subject.signature.calls, subject.evidence
    types = {name: _schema_type(name, [call.inputs[name] for call in calls]) for name in subject.parameters}
    forms = [form for call in calls for form in (*call.inputs.values(), *(call.outputs or ()))]
    dtypes = {form.dtype for form in forms if isinstance(form, TensorForm)}
    return {
        "namespace": package_name(subject),
        "name": identifier(subject.target.name.lower(), TAKEN),
        "candidate": subject.candidate.id,
        "arch": evidence.arch,
        "needs_gpu": any(word in subject.source for word in ("cuda", "cpp_extension", "inline_asm")),
        "uses_bfloat16": "bfloat16" in dtypes or "bfloat16" in subject.source,
        "parameters": ", ".join(f"{types[name]} {short}" for name, short in subject.parameters.items()),
        "inputs": list(subject.parameters),
        "constants": subject.constants,
        "has_prepare": interface.has_prepare,
        "reference_traces": interface.traced and interface.traced.sizes,
        "reference_writes": interface.reference_writes,
        "reuses_outputs": any(call.reuses_outputs for call in calls),
        "outputs": output_rules(subject.signature),
        "retuned": subject.retuned,
        "verified": [
            call.model_dump(include={"shape", "listed", "seed"})
            | {"arguments": {name: _argument(form) for name, form in call.inputs.items()}}
            for call in calls
        ],
    }


def _argument(form: TensorForm | PlainForm) -> object:
    return form.model_dump() if isinstance(form, TensorForm) else form.value


def _schema_type(name: str, forms: list[TensorForm | PlainForm]) -> str:
    plain = [form for form in forms if isinstance(form, PlainForm)]
    if odd := next((form.type for form in plain if form.text is None), None):
        raise InputError(f"an operator cannot take {name!r}, which is a {odd}: use --format file")
    values = [form.value for form in plain]
    types = {SCHEMA_TYPES[type(value)] for value in values if value is not None}
    types |= {"Tensor"} if len(plain) < len(forms) or not types else set()
    if len(types) > 1 and types & {"Tensor", "str"}:
        raise InputError(f"an operator cannot take {name!r}, whose type varies: use --format file")
    return (types.pop() if len(types) == 1 else "Scalar") + "?" * (None in values)
