"""The tuner against made-up times."""

import pytest

from harness.evidence import Trial
from kernel_search.tuner import best_knobs, next_settings, standings

SPACE = {"a": [1, 2, 4, 8], "b": [1, 2, 4, 8], "c": [1, 2, 4, 8], "d": [1, 2, 4, 8]}
IDEAL = {"small": {"a": 1, "b": 2, "c": 4, "d": 1}, "large": {"a": 8, "b": 2, "c": 4, "d": 8}}


def misses(shape, knobs):
    return sum(knobs.get(name) != value for name, value in IDEAL[shape].items())


def tune(space, rounds, count, seed=0):
    trials = []
    for _ in range(rounds):
        for knobs in next_settings(space, list(IDEAL), trials, count, seed):
            trials += [Trial(shape=shape, knobs=knobs, median_us=1 + misses(shape, knobs)) for shape in IDEAL]
    return trials


def test_each_shape_gets_its_own_best_from_a_quarter_of_the_space():
    found = [best_knobs(tune(SPACE, rounds=8, count=8, seed=seed)) for seed in range(4)]
    # Drawing at random would hit about two of these eight.
    assert sum(best[shape] == IDEAL[shape] for best in found for shape in IDEAL) >= 5


def test_a_small_space_is_tried_whole_once_starting_with_the_defaults():
    trials = tune({"a": [1, 8], "tile": [[1, 2], None]}, rounds=3, count=3)
    settings = [trial.knobs for trial in trials if trial.shape == "small"]
    assert settings[0] == {}
    assert len(settings) == len(set(map(str, settings))) == 5


def test_a_setting_that_is_wrong_anywhere_is_picked_nowhere():
    trials = [
        Trial(shape="small", knobs={"a": 1}, median_us=1),
        Trial(shape="small", knobs={"a": 2}, median_us=2),
        Trial(shape="small", knobs={"a": 4}, median_us=3),
        Trial(shape="large", knobs={"a": 1}, failure="wrong_output"),
    ]
    assert best_knobs(trials) == {"small": {"a": 2}}
    assert [(s.knobs, s.mean) for s in standings(trials)] == [({"a": 2}, 1), ({"a": 4}, pytest.approx(1.5))]


def test_settings_stand_by_their_wins_and_then_by_their_mean():
    times = {1: (10, 400), 2: (11, 110), 4: (None, 100), 8: (20, 800)}
    trials = [
        Trial(shape=shape, knobs={"a": a}, median_us=us, failure=None if us else "limit")
        for a, pair in times.items()
        for shape, us in zip(IDEAL, pair, strict=True)
    ]
    found = standings(trials)
    assert [(s.knobs["a"], s.wins, len(s.ratios)) for s in found] == [
        (4, 1, 1),
        (1, 1, 2),
        (2, 0, 2),
        (8, 0, 2),
    ]
    assert [s.mean for s in found] == pytest.approx([1, 2, 1.1, 4])
    assert found[-1].worst_shape == "large"
