"""The roles' prompts. They begin with what never changes in a run, so that providers can cache it."""

import re
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from experiment_log.events import Requested
from experiment_log.settings import Role
from harness.architectures import find_architecture
from harness.rules import load_rules
from kernel_search.candidate import Candidate, diff
from kernel_search.knowledge import Knowledge
from kernel_search.loop.budget import ROOMS, count_tokens
from kernel_search.loop.prompts import picks
from kernel_search.run import Run
from kernel_search.text import describe_knobs, figure
from kernel_search.tuner import standings
from kernel_search.world_model import memory, outcomes
from kernel_search.world_model.calibration import calibration
from kernel_search.world_model.winners import winners


@dataclass
class Question:
    role: Role
    topic: str
    idea: str | None
    candidate: Candidate | None
    """The kernel whose source and evidence the model sees."""


def compose(
    run: Run,
    knowledge: Knowledge,
    question: Question,
    problem: str | None = None,
    lookups: list[str] | None = None,
) -> Requested:
    """The fullest prompt that fits the budget. `problem` is what was wrong with the last reply."""
    header, candidate, lookups = run.header, question.candidate, lookups or []
    idea = run.tree[question.idea] if question.idea else None
    evidence, intent = candidate.evidence if candidate else None, idea.intent if idea else ""
    briefing = knowledge.brief(header.arch, header.target.name, evidence, intent, lookups)
    trials = run.settings.tuning_rounds * run.settings.settings_per_round
    arch, rules = find_architecture(header.arch), load_rules(header.arch, header.target.name)
    prefix = _render("prefix", target=header.target, arch=arch, rules=rules, trials=trials)
    for room in ROOMS:
        shown = briefing.within(room.reference)
        prompt = prefix + _render(
            question.role,
            run=run,
            room=room,
            idea=idea,
            candidate=candidate,
            briefing=shown,
            problem=problem,
            lookups=lookups,
            may_look_up=room.reference and len(run.asked(question.topic)) < run.settings.reply_retries,
        )
        if count_tokens(prompt) <= run.settings.prompt_tokens:
            break
    return Requested(
        id=f"{run.id}-r{len(run.requests) + 1}",
        role=question.role,
        topic=question.topic,
        idea=question.idea,
        candidate=candidate.id if candidate else None,
        prompt=prompt,
        prefix_length=len(prefix),
        cards=[card.id for card in shown.cards],
        skills=[skill.id for skill in shown.skills],
        lookups=lookups,
    )


def _render(name: str, **context: object) -> str:
    return _TEMPLATES.get_template(f"{name}.md.jinja").render(context)


def _fenced(text: str, language: str = "") -> str:
    """A code block that `text` cannot close."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _brief(text: str, most: int) -> str:
    """On one line, in at most so many bytes."""
    data = " ".join(text.split()).encode()
    return data[:most].decode(errors="ignore") + " [...]" * (len(data) > most)


_TEMPLATES = Environment(
    loader=PackageLoader(__name__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(brief=_brief, diff=diff, fenced=_fenced, figure=figure, knobs=describe_knobs)
_TEMPLATES.globals.update(
    calibration=calibration,
    memory=memory,
    outcomes=outcomes,
    picks=picks,
    standings=standings,
    winners=winners,
)
