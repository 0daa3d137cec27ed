"""Solution files, which answer the definitions of FlashInfer Trace and SOL-ExecBench."""

import json
import posixpath
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from harness.errors import InputError, explain
from harness.files import read_text, unix_lines
from harness.formats import bundle, python
from harness.formats.glue import ANSWER_NAMES, KERNEL_NAMES, render, with_modules
from harness.formats.origin import Origin
from harness.formats.requirements import packages, requirements
from harness.jobs import source_hash
from harness.target import Target

ENTRY = "solution"
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
RESERVED = KERNEL_NAMES | ANSWER_NAMES


def _inside(path: str) -> str:
    parsed = PurePosixPath(path.replace("\\", "/"))
    if parsed.is_absolute() or ".." in parsed.parts:
        raise ValueError("it must be a relative path with no '..'")
    return str(parsed)


class Source(BaseModel):
    path: Annotated[str, AfterValidator(_inside)]
    content: Annotated[str, AfterValidator(unix_lines)] = ""
    """Without it, the file is beside the solution."""


class CompileOptions(BaseModel):
    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class Spec(BaseModel):
    entry_point: str = Field(pattern=r"^.+::\w+$")
    destination_passing_style: bool = True
    language: str | None = None
    """FlashInfer's; SOL-ExecBench has a list, and binds C++ with torch by default."""
    languages: list[str] = []
    binding: str | None = None
    compile_options: CompileOptions | None = None


class Solution(BaseModel):
    spec: Spec
    sources: list[Source] = Field(min_length=1, max_length=64)


def read_answer(path: Path, origin: Origin, document: Any) -> str:
    subject = f"the solution {path}"
    try:
        solution = Solution.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{subject} is broken: {explain(error)}") from error
    spec, files = (
        solution.spec,
        {source.path: source.content or _beside(path, source) for source in solution.sources},
    )
    file, _, entry = spec.entry_point.rpartition("::")
    if (file := str(PurePosixPath(file.replace("\\", "/")))) not in files:
        raise InputError(f"{subject} has its entry point in {file!r}, which is not among its sources")
    if spec.destination_passing_style and not origin.outputs:
        raise InputError(
            f"{subject} has destination_passing_style, and only a definition gives the outputs' shapes"
        )
    if file.endswith(".py"):
        if not python.statements(files[file]):
            return files[file]
        if entry not in python.defined(files[file]):
            raise InputError(f"{subject} has the entry point {entry!r}, which {file!r} does not define")
        source, entry = _bundled(files, PurePosixPath(file), entry), f"their_{entry}"
    elif (spec.binding or ("torch" if spec.languages else "tvm-ffi")) == "torch":
        cpp, cuda = _unit(files, (".cpp", ".cc", ".cxx", ".c")), _unit(files, (".cu",))
        options, name = spec.compile_options or CompileOptions(), f"solution_{source_hash(cpp + cuda)[:16]}"
        source = render("solution_extension", cpp=cpp, cuda=cuda, options=options, name=name, entry=entry)
        entry = "_entry"
    else:
        raise InputError(
            f"{subject} is C++ that is bound with TVM FFI, and only the torch binding is supported"
        )
    glue = render(
        "solution_kernel", origin=origin, entry=entry, is_given_outputs=spec.destination_passing_style
    )
    return python.joined(source, glue)


def _beside(solution: Path, source: Source) -> str:
    return "" if source.path.endswith("__init__.py") else read_text(solution.parent / source.path)


def _bundled(files: dict[str, str], main: PurePosixPath, entry: str) -> str:
    paths = [path for path in map(PurePosixPath, files) if path.parent == main.parent and path != main]
    texts = {path.stem: files[str(path)] for path in paths if path.suffix == ".py"}
    modules = {name: bundle.redirected(text, texts) for name, text in texts.items()}
    return with_modules(python.set_aside(files[str(main)], RESERVED | {entry}), modules)


def _unit(files: dict[str, str], suffixes: tuple[str, ...]) -> str:
    """The files of one language as one text, with each header of theirs where it is first included."""
    seen: set[str] = set()

    def expanded(path: str) -> str:
        def included(line: re.Match[str]) -> str:
            places = posixpath.normpath(posixpath.join(posixpath.dirname(path), line[1])), line[1]
            return next((expanded(place) for place in places if place in files), line[0])

        if path in seen:
            return ""
        seen.add(path)
        return INCLUDE.sub(included, files[path]) + "\n"

    return "".join(expanded(path) for path in files if path.endswith(suffixes))


def write_answer(target: Target, origin: Origin, source: str) -> tuple[str, str]:
    """One file for both harnesses, each of which ignores the other's key for the language."""
    glue = render("solution_answer", origin=origin, entry=ENTRY, prepares="prepare" in python.defined(source))
    imported = requirements(packages(source))
    document = {
        "name": f"{target.name}_{source_hash(source)[:8]}",
        "definition": target.name,
        "author": "kernel-search",
        "spec": {
            "language": "triton" if "triton" in imported else "python",
            "languages": ["triton" if "triton" in imported else "pytorch"],
            "target_hardware": ["LOCAL"],
            "entry_point": f"main.py::{ENTRY}",
            "dependencies": sorted({each for name, found in imported.items() for each in found or [name]}),
            "destination_passing_style": False,
        },
        "sources": [{"path": "main.py", "content": python.joined(python.set_aside(source, [ENTRY]), glue)}],
    }
    return "solution.json", json.dumps(document, indent=2) + "\n"
