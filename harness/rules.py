"""The rules in rules/: hard limits on what the compiler produced, and diagnoses of profiles."""

import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import yaml
from jinja2 import Environment, StrictUndefined

from harness import ROOT
from harness.architectures import Architecture
from harness.evidence import CompiledKernel, Evidence, Failure, KernelProfile, Record

FOLDER = ROOT / "rules"
MINOR_SHARE = 0.15
"""A launch that takes less of its shape's time than this is not worth a diagnosis."""

_EXPRESSIONS = Environment(undefined=StrictUndefined)
_EXPRESSIONS.tests["matches"] = lambda text, pattern: bool(re.search(pattern, text))
_expression = cache(_EXPRESSIONS.compile_expression)


class Limit(Record):
    """Either a condition on a compiled kernel, or a refusal by the compiler itself."""

    id: str
    fix: str
    when: str = "false"
    problem: str = ""
    compiler_says: str | None = None
    warning: str = ""
    """For a limit that no coder would expect: every prompt says this."""


class DiagnosisRule(Record):
    id: str
    when: str
    bottleneck: str
    skills: list[str]
    fires: dict[str, object]
    spares: dict[str, object]

    def applies(self, facts: dict[str, object]) -> bool:
        """A counter that was not read is NaN, so no comparison with it holds."""
        known = {name: value for name, value in facts.items() if value is not None}
        unknown = dict.fromkeys([*KernelProfile.model_fields, "spill_bytes"], math.nan)
        return bool(_expression(self.when)({**unknown, "stalls": {}, **known}))


class Diagnosis(Record):
    rule: DiagnosisRule
    launches: list[str]


class Rules(Record):
    limits: list[Limit] = []
    diagnoses: list[DiagnosisRule] = []
    skills: list[str] = []
    """Those that always help with the operation."""

    def broken_by(self, kernel: CompiledKernel, arch: Architecture) -> Failure | None:
        facts = kernel.model_dump() | {"arch": arch}
        for limit in self.limits:
            if _expression(limit.when)(facts):
                problem = _EXPRESSIONS.from_string(limit.problem).render(facts)
                return Failure(kind="limit", rule=limit.id, message=f"{problem}. {_advice(limit)}")
        return None

    def explained(self, failure: Failure) -> Failure:
        """A compile error, with the rule that it broke and the fix if one is known."""
        for limit in self.limits:
            if (
                failure.kind == "compile"
                and limit.compiler_says
                and re.search(limit.compiler_says, failure.message)
            ):
                headline = f"{failure.headline.rstrip('.')}. {_advice(limit)}"
                message = failure.message.replace(failure.headline, headline, 1)
                return failure.model_copy(update={"rule": limit.id, "message": message})
        return failure

    def diagnose(self, evidence: Evidence) -> list[Diagnosis]:
        """The bottlenecks of the launches that matter, the most widespread first."""
        launches, found = list(_major_launches(evidence)), []
        for rule in self.diagnoses:
            if places := [place for place, facts in launches if rule.applies(facts)]:
                found.append(Diagnosis(rule=rule, launches=list(dict.fromkeys(places))))
        return sorted(found, key=lambda diagnosis: -len(diagnosis.launches))


@cache
def load_rules(arch: str, operation: str) -> Rules:
    """An operation's rules, then the architecture's, then those that hold everywhere."""
    files = [
        FOLDER / "operations" / f"{operation}.yaml",
        FOLDER / "architectures" / f"{arch}.yaml",
        FOLDER / "common.yaml",
    ]
    parts = [read_rules(file) for file in files if file.exists()]
    return Rules(
        **{field: [rule for part in parts for rule in getattr(part, field)] for field in Rules.model_fields}
    )


def read_rules(path: Path) -> Rules:
    return Rules.model_validate(yaml.safe_load(path.read_text()))


def _major_launches(evidence: Evidence) -> Iterator[tuple[str, dict[str, object]]]:
    """Each one's name and shape, and the facts that a diagnosis may ask about."""
    launches = evidence.profile.kernels if evidence.profile else []
    for launch in launches:
        whole = sum(other.duration_us for other in launches if other.shape == launch.shape)
        spills = [kernel.spill_bytes for kernel in evidence.build.kernels if kernel.name == launch.name]
        if launch.duration_us >= MINOR_SHARE * whole:
            facts = launch.model_dump() | {"spill_bytes": max(spills, default=0)}
            yield f"{launch.name} at {launch.shape}", facts


def _advice(limit: Limit) -> str:
    return f"Rule {limit.id}: {limit.fix}."
