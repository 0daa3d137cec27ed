"""What must be installed for a file to run."""

import sys
from importlib.metadata import packages_distributions

from harness.formats import bundle

DISTRIBUTIONS = {
    "torch": ["torch>=2.11"],
    "triton": ["triton>=3.6"],
    "cuda": ["cuda-bindings>=12.9", "cuda-pathfinder>=1.3"],
}


def packages(source: str) -> set[str]:
    """Those that it imports, with those of the modules that it carries."""
    own = {name.partition(".")[0] for name in bundle.imported(source) if not name.startswith(bundle.PREFIX)}
    return own.union(*(packages(text) for _, text in bundle.carried(source))) - sys.stdlib_module_names


def requirements(names: set[str]) -> dict[str, list[str]]:
    """For each package, the distributions that provide it, as pip takes them. Empty if none is known here."""
    installed = packages_distributions() if names - DISTRIBUTIONS.keys() else {}
    known = {**installed, **DISTRIBUTIONS}
    return {name: known.get(name, []) for name in names}
