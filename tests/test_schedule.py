"""The times here are invented."""

import random
from itertools import cycle
from statistics import median

import pytest

from harness.child.schedule import Schedule

MIB = 2**20


def follow(times, input_bytes=MIB, in_graph=True, bytes_at_a_place=2 * MIB):
    """The samples that a schedule takes from `times`, and the number of places."""
    samples, places = [], 1
    schedule = Schedule(input_bytes, in_graph, lambda: places * bytes_at_a_place)
    while not schedule.is_over(samples):
        places += schedule.moves(samples)
        samples.append(next(times))
    return samples, places


@pytest.mark.parametrize(
    ("times", "options", "calls", "places"),
    [
        pytest.param([80, 120], {}, 30, 1, id="long"),
        pytest.param([4, 6], {"input_bytes": 65 * MIB}, 30, 1, id="large inputs"),
        pytest.param([4, 6], {"in_graph": False}, 30, 1, id="no graph"),
        pytest.param([20, 20.8], {}, 30, 30, id="brief and steady"),
        pytest.param([4, 6], {}, 120, 120, id="never steady"),
        pytest.param([4, 6], {"bytes_at_a_place": 32 * MIB}, 64, 64, id="2 GiB held"),
        pytest.param([4, 6], {"bytes_at_a_place": 512 * MIB}, 30, 4, id="2 GiB held early"),
    ],
)
def test_only_a_brief_kernel_moves_and_only_an_unsteady_one_gets_more_calls(times, options, calls, places):
    samples, visited = follow(cycle(times), **options)
    assert (len(samples), visited) == (calls, places)


def test_a_brief_time_that_depends_on_its_place_repeats_better_than_thirty_calls_do():
    generator = random.Random(0)
    runs = [follow(iter(lambda: generator.gauss(5, 0.35), None))[0] for _ in range(100)]
    error, error_of_thirty = (median(abs(median(run[:n]) - 5) for run in runs) for n in (None, 30))
    assert error < 0.01 * 5
    assert error < 0.8 * error_of_thirty
