import pytest

from harness.evidence import Timing
from kernel_search.text import describe_method


@pytest.mark.parametrize(
    ("timed", "said"),
    [
        ([(30, "cuda_graph")] * 2, "30 CUDA graph replays"),
        ([(100, "cuda_graph"), (30, "cuda_graph"), (64, "cuda_graph")], "30 to 100 CUDA graph replays"),
        ([(30, "cuda_events"), (30, "cuda_graph")], "30 CUDA graph replays or calls between CUDA events"),
    ],
)
def test_the_method_that_is_stated_covers_every_shape(timed, said):
    timings = [Timing(median_us=5, spread=0, calls=calls, method=method) for calls, method in timed]
    assert describe_method(timings).startswith(f"Medians of {said} from a cold L2.")
