"""Choosing knobs for each timed shape.

Each shape has its own Optuna study, rebuilt from the logged trials. Compiling a setting costs far more
than timing it, so the studies take turns to propose, and every proposal is timed at every shape.
"""

import math
import random
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import geometric_mean

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from pydantic import JsonValue

from harness.evidence import Knobs, Trial

Space = dict[str, list[JsonValue]]
Choice = tuple[int, ...]
"""For each knob, the index of its value."""

ASKS_PER_SETTING = 6


@dataclass(frozen=True)
class Standing:
    knobs: Knobs
    ratios: dict[str, float]
    """At each shape where the setting ran, its time over that of the fastest one there."""

    @property
    def mean(self) -> float:
        return geometric_mean(self.ratios.values())

    @property
    def worst_shape(self) -> str:
        return max(self.ratios, key=self.ratios.__getitem__)

    @property
    def wins(self) -> int:
        return sum(ratio == 1 for ratio in self.ratios.values())


def next_settings(space: Space, shapes: list[str], trials: list[Trial], count: int, seed: int) -> list[Knobs]:
    """Up to `count` settings that have not been tried. The first of all is {}, the defaults."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    chance = random.Random(f"{seed} {len(trials)}")
    tried = {_choice(space, trial.knobs) for trial in trials if trial.knobs}
    studies = [_study(space, [t for t in trials if t.shape == s], chance.getrandbits(31)) for s in shapes]
    chance.shuffle(studies)
    settings: list[Knobs] = [] if trials else [{}]
    untried = math.prod(map(len, space.values())) - len(tried)
    for study in islice(cycle(studies), min(count - len(settings), untried)):
        choice = _ask(study, space, tried, chance)
        tried.add(choice)
        settings.append({name: space[name][index] for name, index in zip(space, choice, strict=True)})
    return settings


def best_knobs(trials: list[Trial]) -> dict[str, Knobs]:
    """The fastest setting at each shape."""
    return {t.shape: t.knobs for t in sorted(_trusted(trials), key=lambda trial: -(trial.median_us or 0))}


def standings(trials: list[Trial]) -> list[Standing]:
    """Each setting over all the shapes: first those that win at most shapes, then the nearest on average."""
    trusted = _trusted(trials)
    fastest, found = fastest_times(trusted), dict[str, Standing]()
    for trial in trusted:
        standing = found.setdefault(repr(sorted(trial.knobs.items())), Standing(trial.knobs, {}))
        standing.ratios[trial.shape] = (trial.median_us or 0) / fastest[trial.shape]
    return sorted(found.values(), key=lambda standing: (-standing.wins, standing.mean))


def fastest_times(trials: list[Trial]) -> dict[str, float]:
    timed = sorted(((trial.median_us, trial.shape) for trial in trials if trial.median_us), reverse=True)
    return {shape: median_us for median_us, shape in timed}


def _trusted(trials: list[Trial]) -> list[Trial]:
    """Those with a time. A setting that went wrong at any shape is trusted at none."""
    faulty = [trial.knobs for trial in trials if trial.failure not in (None, "compile", "limit")]
    return [trial for trial in trials if trial.median_us and trial.knobs not in faulty]


def _ask(study: optuna.Study, space: Space, tried: set[Choice], chance: random.Random) -> Choice:
    """The study's next proposal or, if it keeps repeating itself, a step from that to something new."""
    for _ in range(ASKS_PER_SETTING):
        trial = study.ask(_distributions(space))
        study.tell(trial, state=optuna.trial.TrialState.FAIL)  # Its result comes with the next rebuild.
        if (choice := tuple(trial.params[name] for name in space)) not in tried:
            return choice
    sizes = [len(values) for values in space.values()]
    while choice in tried:
        knob = chance.randrange(len(sizes))
        choice = (*choice[:knob], chance.randrange(sizes[knob]), *choice[knob + 1 :])
    return choice


def _study(space: Space, trials: list[Trial], seed: int) -> optuna.Study:
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=4))
    study.add_trials(
        optuna.trial.create_trial(
            params=dict(zip(space, _choice(space, trial.knobs), strict=True)),
            distributions=_distributions(space),
            value=trial.median_us or math.inf,
        )
        for trial in trials
        if trial.knobs
    )
    return study


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(range(len(values))) for name, values in space.items()}


def _choice(space: Space, knobs: Knobs) -> Choice:
    return tuple(values.index(knobs[name]) for name, values in space.items())
