"""The batch file: targets, one to a line or as YAML, with any settings beside them."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.files import parse_yaml, read_text
from harness.target import built_in_names

MOST_TARGETS = 10_000
YAML_LINE = re.compile(r"""^\s*(-(\s|--)|[\[{]|["']?\w+["']?:(\s|$))""", re.MULTILINE)


@dataclass
class Listing:
    folder: Path
    targets: list[str]
    """Built-in names, and paths."""
    settings: dict[str, Any]


def read_listing(path: Path) -> Listing:
    text = read_text(path)
    lines = [re.sub(r"(^|\s)#.*", "", line).strip().strip("\"'") for line in text.splitlines()]
    found = parse_yaml(path, text) if YAML_LINE.search(text) else list(filter(None, lines))
    settings = {str(k): v for k, v in found.items()} if isinstance(found, dict) else {"targets": found}
    entries = settings.pop("targets", None)
    entries = [entries] if isinstance(entries, str) else entries
    if not (entries and isinstance(entries, list)):
        raise InputError(f"{path} lists no targets: give one to a line, or a YAML list under `targets`")
    if odd := [number for number, entry in enumerate(entries, 1) if not isinstance(entry, str)]:
        raise InputError(f"target {odd[0]} in {path} is not a name or a path")
    if len(entries) > MOST_TARGETS:
        raise InputError(f"{path} lists more than the limit of {MOST_TARGETS} targets")
    # Each Ray node unpacks a job's folder anew, under the driver's feet if the two share a disk.
    folder = path.parent.absolute()
    targets = dict.fromkeys(target for entry in entries for target in _expand(entry, folder))
    return Listing(folder, list(targets), settings)


def _expand(entry: str, folder: Path) -> list[str]:
    """Paths start from the batch file's folder. One that matches nothing is kept, to be reported."""
    if entry in built_in_names():
        return [entry]
    path = Path(entry).expanduser()
    if (folder / path).exists():
        return [str(folder / path)]
    matches = sorted(glob.glob(str(path), root_dir=folder, recursive=True))  # noqa: PTH207
    return [str(folder / match) for match in matches] or [str(folder / path)]
