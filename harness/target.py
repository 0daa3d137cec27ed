"""A target as text that can travel, and the ones that are built in."""

import ast
import difflib
from pathlib import Path

from harness.errors import InputError
from harness.evidence import Record
from harness.files import read_text

BUILT_IN = Path(__file__).with_name("targets")
MAIN_FILES = ("target.py", "task.yml", "task.yaml", "definition.json")
JITTERED = "jittered"


class Target(Record):
    name: str
    source: str
    contract: str = ""

    @property
    def description(self) -> str:
        """The first line of the file's docstring."""
        return (ast.get_docstring(ast.parse(self.source)) or "").partition("\n")[0]


class Outline(Record):
    """What a target turned out to hold, once loaded. Shapes go by their labels, such as `rows=3`."""

    shapes: list[str]
    check_shapes: list[str]
    small_shapes: list[str]
    """The shapes that Triton's interpreter can get through."""
    hidden_shapes: list[str] = []
    """Small shapes that are not in the target's source, and so in no prompt."""
    variations: list[str] = [JITTERED]
    """The ways to change the inputs' values under which the reference was found to work."""
    varied_shape: str | None = None
    baselines: list[str] = []
    """The target's own, besides its reference."""


def built_in_names() -> list[str]:
    return sorted(path.parent.name for path in BUILT_IN.glob("*/target.py"))


def locate_target(name_or_path: str, folder: Path = Path()) -> Path:
    """The file meant by a built-in name, or by a path from `folder` to a target, a task or their folder."""
    path, names = folder / Path(name_or_path).expanduser(), built_in_names()
    if name_or_path in names:
        namesake, path = path, BUILT_IN / name_or_path
        if _main_files(namesake) and not namesake.samefile(path):
            raise InputError(
                f"{name_or_path} is both a built-in target and a folder: give {namesake.absolute()} or {path}"
            )
    if path.is_dir():
        if len(files := _main_files(path)) != 1:
            raise InputError(
                f"the folder {path} holds none of {', '.join(MAIN_FILES)}: give the target's own file"
            )
        return files[0]
    if path.exists():
        return path
    close = difflib.get_close_matches(name_or_path, names, n=1)
    hint = f"did you mean {close[0]}?" if close else f"built in: {', '.join(names)}"
    raise InputError(f"no target {name_or_path!r}: it is neither built in nor a file; {hint}")


def _main_files(folder: Path) -> list[Path]:
    """The first with a known name, or else each definition that has its workloads beside it."""
    named = [path for path in map(folder.joinpath, MAIN_FILES) if path.exists()]
    return named[:1] or [path for path in folder.glob("*.json") if path.with_suffix(".jsonl").exists()]


def read_target(path: Path, timeout: float = 120) -> Target:
    """A file named target.py takes its folder's name, and the contract.md beside it.

    A task in another format is translated, which runs its code in a child for `timeout` seconds a step.
    """
    from harness.formats import translate_task  # which builds on this module

    source = read_text(path)
    if translated := translate_task(path, source, timeout):
        return translated
    if path.name != "target.py":
        return Target(name=path.stem, source=source)
    contract = path.with_name("contract.md")
    return Target(
        name=path.resolve().parent.name,
        source=source,
        contract=read_text(contract) if contract.exists() else "",
    )


def shipped_kernels(path: Path, arch: str) -> list[Path]:
    """The seed that comes with a target.py, then the kernel named for `arch`."""
    files = [path.parent / "kernels" / f"{name}.py" for name in ("seed", arch)]
    return [file for file in files if path.name == "target.py" and file.exists()]
