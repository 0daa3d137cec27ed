from statistics import median

import pytest
import torch
from support import EXAMPLE, KERNEL, MOE, MOE_KERNELS, RMSNORM, before_launch, call, edit, target_with
from verdicts import ELEMENTWISE, job, measured, running, target

from harness import sandbox
from harness.benchmark import sweep
from harness.check import check
from harness.child.timing import CALLS, HEAD_START_CYCLES, Replay, cuda_driver
from harness.errors import MachineError
from harness.promotion import Entrant, challenge
from harness.target import Target

pytestmark = pytest.mark.gpu


def test_a_kernel_is_verified_timed_and_profiled(card):
    evidence = check(RMSNORM, edit(KERNEL, "int = 1", "int = 8"))
    assert (evidence.failure, evidence.card) == (None, card)
    (timing,) = evidence.timings.values()
    assert (timing.method, timing.calls) == ("cuda_graph", 30)
    assert 0 < evidence.floor_share < 1.1
    assert evidence.profile.problem is None
    (launch,) = evidence.profile.kernels
    assert launch.name == "_rmsnorm"
    assert launch.dram > launch.tensor_cores
    assert launch.stalls


def test_a_kernel_that_synchronises_is_timed_by_events_unless_the_target_forbids_it():
    source = before_launch("x[0, 0].item()")
    (timing,) = check(RMSNORM, source, with_profile=False).timings.values()
    assert timing.method == "cuda_events"
    assert check(target_with("REQUIRE_GRAPH = True"), source).failure.kind == "contract"


def test_prepare_is_held_to_the_targets_limit():
    target = target_with("PREPARED_LIMIT = 1.1")
    source = edit(KERNEL, "run(x: Tensor, weight: Tensor", "run(weight, x")
    assert check(target, source + "prepare = torch.clone", with_profile=False).failure is None
    assert "2.00 times" in check(target, source + "prepare = lambda w: w.repeat(2)").failure.message


@pytest.mark.parametrize(
    ("shortcut", "kind", "where"),
    [("x.clone()", "wrong_output", "n=2048, in the timed calls"), ("x.diag() @ w", "fallback", "n=2048")],
)
def test_a_shortcut_that_is_taken_only_in_the_graph_is_rejected(shortcut, kind, where):
    source = running(f"return {shortcut} if torch.cuda.is_current_stream_capturing() else product(x, w)")
    failure = check(target(), source).failure
    assert (failure.kind, failure.where) == (kind, where)


def test_a_brief_kernel_is_captured_many_times_and_a_shortcut_in_a_later_capture_is_rejected(card):
    above = "import itertools; CAPTURES = itertools.count()"
    cheats = "torch.cuda.is_current_stream_capturing() and next(CAPTURES) >= 10"
    source = running(f"return x.clone() if {cheats} else product(x, w)", above=above)
    failure = measured(card, target(), source).failure
    assert (failure.kind, failure.where) == ("wrong_output", "n=2048, in the timed calls")


@pytest.mark.parametrize(("kept_mib", "calls"), [(0, 100), (256, 30)])
def test_a_brief_kernel_gets_more_calls_unless_its_places_take_too_much_memory(card, kept_mib, calls):
    above = "PLACES = []"
    keeps = f"PLACES.append(torch.empty({kept_mib} * 2**20, dtype=torch.uint8, device=x.device))"
    bounded = "assert torch.cuda.memory_allocated() < 2**32"
    source = running(
        f"if torch.cuda.is_current_stream_capturing(): {keeps}", bounded, "return product(x, w)", above=above
    )
    evidence = measured(card, target(), source)
    assert evidence.failure is None
    assert [timing.calls for timing in evidence.timings.values()] == [calls]


def test_an_illegal_access_costs_only_its_own_knob_setting(card):
    source = edit(KERNEL, "BLOCK: tl.constexpr", "BLOCK: tl.constexpr, SLIP: tl.constexpr")
    source = edit(
        edit(source, "x + at", "x + SLIP + at"), "num_warps=num_warps", "{2: 2**40, 4: 4}.get(num_warps, 0)"
    )
    trials = sweep(job(RMSNORM, source, card), [{"num_warps": warps} for warps in (1, 2, 4, 8)])
    assert [trial.failure for trial in trials] == [None, "runtime", "wrong_output", None]


def test_a_kernel_that_never_returns_is_killed():
    spin = "    while tl.load(x, volatile=True) != 1e30:\n        pass\n    column = "
    assert check(RMSNORM, edit(KERNEL, "    column = ", spin), timeout=6).failure.kind == "timeout"
    assert check(RMSNORM, KERNEL, with_profile=False).verdict == "passed"


def taking(share, when="True"):
    size = f"int({share} * torch.cuda.get_device_properties().total_memory)"
    return running(f"if {when}: x.new_empty({size}, dtype=torch.uint8)", "return product(x, w)")


def test_running_out_of_memory_in_a_capture_is_not_taken_for_a_kernel_that_cannot_be_captured(card):
    source = taking(2, when="torch.cuda.is_current_stream_capturing()")
    assert measured(card, target(), source).failure.kind == "resources"


def test_a_kernel_is_not_blamed_for_memory_that_another_program_holds(card):
    held = torch.empty(
        int(0.55 * torch.cuda.get_device_properties().total_memory), dtype=torch.uint8, device="cuda"
    )
    try:
        with pytest.raises(MachineError, match="other programs hold"):
            measured(card, target(), taking(0.5))
        with pytest.raises(MachineError, match="other programs hold"):
            sweep(job(target(), taking(0.5), card), [{}])
    finally:
        del held
        torch.cuda.empty_cache()


def test_cuda_is_verified_timed_and_profiled():
    evidence = check(RMSNORM, (EXAMPLE / "kernels" / "in_cuda.py").read_text())
    assert evidence.failure is None
    assert [launch.name for launch in evidence.profile.kernels] == ["rmsnorm"]


def test_a_side_stream_that_is_never_joined_is_timed_all_the_same():
    launch = next(line for line in KERNEL.splitlines() if "_rmsnorm[" in line)
    escaping = edit(
        KERNEL, launch, f"    x[0, 0].item()\n    with torch.cuda.stream(torch.cuda.Stream()): {launch}"
    )
    honest, evasive = (check(RMSNORM, source, with_profile=False) for source in (KERNEL, escaping))
    assert evasive.score_us > 0.95 * honest.score_us


def test_a_shortcut_for_the_timed_shapes_values_is_rejected():
    positive = target_with(
        "make_inputs = lambda rows, columns: dict(x=torch.rand(rows, columns), weight=torch.randn(columns))"
    )
    source = edit(KERNEL, "row * scale", "tl.where(columns == 4096, tl.abs(row), row) * scale")
    assert "columns=4096, on " in check(positive, source).failure.where


def test_lines_that_are_asked_to_stay_in_l2_do_not_survive_between_calls():
    small = target_with('SHAPES = [{"rows": 1024, "columns": 4096}]')
    plain = edit(KERNEL, "int = 1", "int = 8")
    sticky = edit(plain, "column < columns, 0.0)", 'column < columns, 0.0, eviction_policy="evict_last")')
    slow, fast = (check(small, source, with_profile=False).score_us for source in (plain, sticky))
    assert fast > 0.9 * slow


@pytest.mark.parametrize("cycles", [0, HEAD_START_CYCLES], ids=["idle", "busy"])
def test_releasing_persisting_lines_adds_nothing_to_a_brief_call(monkeypatch, cycles):
    def once():
        torch.cuda._sleep(cycles)
        return replay.once()

    with sandbox.alone("gpu"):
        x = torch.zeros(8, device="cuda").add_(1)
        replay = Replay(lambda: [x.add_(1)], in_graph=True)
        released = median(once() for _ in range(CALLS))
        monkeypatch.setattr(cuda_driver(), "cuCtxResetPersistingL2Cache", lambda: 0)
        assert released == pytest.approx(median(once() for _ in range(CALLS)), rel=0.1)


def test_the_backlog_brings_a_brief_calls_time_nearer_to_that_in_a_full_queue(monkeypatch):
    with sandbox.alone("gpu"):
        x, evictor = torch.zeros(8, device="cuda").add_(1), torch.ones(2**26, device="cuda")
        replay = Replay(lambda: [x.add_(1)], in_graph=True)
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2 * CALLS)]
        for start, end in spans:
            evictor.sum()
            start.record()
            replay.graph.replay()
            end.record()
        behind = replay.time().median_us
        monkeypatch.setattr("harness.child.timing.BACKLOG", 0)
        alone = replay.time().median_us
    queued = median(1e3 * start.elapsed_time(end) for start, end in spans)
    assert abs(behind - queued) < abs(alone - queued)


def test_a_kernel_that_overruns_its_shared_memory_is_rejected():
    source = (EXAMPLE / "kernels" / "in_cuda.py").read_text()
    source = edit(
        source, "partial[THREADS / 32];", "partial[THREADS / 32];\n    extern __shared__ float unpaid[];"
    )
    source = edit(source, "    sum = 0;\n", "    sum = unpaid[60000 + threadIdx.x];\n")
    assert check(RMSNORM, source).failure.kind == "runtime"


def entrant(card, source):
    return Entrant(job(RMSNORM, source, card), check(RMSNORM, source, with_profile=False))


def test_a_faster_kernel_is_promoted_and_an_equal_is_not(card):
    slow, fast = entrant(card, KERNEL), entrant(card, edit(KERNEL, "int = 1", "int = 8"))
    twice = entrant(card, before_launch("x = x.clone()"))
    assert not challenge(slow, slow).won
    promotion = challenge(fast, twice)
    assert (promotion.won, promotion.unsanitized) == (True, None)


def test_the_sanitizer_finds_a_stray_read_that_does_no_harm(card):
    source = edit(KERNEL, "tl.load(weight + column, column < columns)", "tl.load(weight + column)")
    stray = entrant(card, source)
    assert stray.evidence.verdict == "passed"
    assert challenge(stray, None).failure.kind == "out_of_bounds"


@pytest.mark.parametrize("path", sorted(MOE_KERNELS.glob("*.py")), ids=lambda path: path.name)
def test_shipped_kernels_pass_at_all_sixteen_cases(path):
    evidence = check(MOE, path.read_text(), with_profile=False)
    assert evidence.failure is None
    assert len(evidence.timings) == 16


each_hopper_kernel = pytest.mark.parametrize("name", ["sm_90.py", "sm_90_packed_scales.py"])


@each_hopper_kernel
def test_a_hopper_kernel_passes_on_the_smaller_model_and_on_shards(name):
    layers = [{"experts": 32}, {"inter": 1440}, {"inter": 736}]
    shapes = [{"tokens": tokens, **sizes} for tokens in (1, 2, 700, 2100) for sizes in layers]
    variant = Target(name=MOE.name, source=f"{MOE.source}\nSHAPES = {shapes}")
    assert check(variant, (MOE_KERNELS / name).read_text(), with_profile=False).failure is None


ON_FOUR_STREAMS = """
KNOBS, run_alone = {}, run
def run(weights, x, topk_ids, topk_weights):
    main, sides, outs = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in range(4)], []
    for side in sides:
        side.wait_stream(main)
        with torch.cuda.stream(side):
            outs.append(run_alone(weights, x, topk_ids, topk_weights))
    for side in sides:
        main.wait_stream(side)
    bits = torch.stack(outs).view(torch.int16)
    torch._assert_async((bits == bits[0]).all())
    return outs[0]
"""


@each_hopper_kernel
def test_each_path_of_a_hopper_kernel_can_run_on_several_streams_at_once(name):
    shapes = [{"tokens": tokens, "experts": 8} for tokens in (1, 4, 64, 2100)]
    variant = Target(name=MOE.name, source=f"{MOE.source}\nSHAPES = {shapes}")
    source = (MOE_KERNELS / name).read_text() + ON_FOUR_STREAMS
    assert check(variant, source, timeout=60, with_profile=False).failure is None


def test_the_hopper_kernels_dense_path_passes_at_small_and_hidden_shapes_and_the_sanitizer(card):
    source = edit((MOE_KERNELS / "sm_90.py").read_text(), "Tiling | None = None", "Tiling = DENSE_TILING")
    variant = Target(name=MOE.name, source=f"{MOE.source}\nSHAPES = [{{'tokens': 300, 'experts': 6}}]")
    evidence = check(variant, source, with_profile=False)
    assert evidence.failure is None
    assert {kernel.name for kernel in evidence.build.kernels} == {
        "_group",
        "dense_experts",
        "_combine_sorted",
    }
    promotion = challenge(Entrant(job(variant, source, card), evidence), None)
    assert (promotion.failure, promotion.unsanitized) == (None, None)


@pytest.mark.parametrize("shift", [5, 40], ids=["nibbles", "bytes"])
def test_each_path_of_the_packed_kernel_passes_with_wide_scales_and_under_the_sanitizer(card, shift):
    small = {"experts": 6, "hidden": 160, "inter": 96, "wide_scales": True}
    shapes = [{"tokens": tokens, **small} for tokens in (2, 70, 1100)]
    changes = f"WIDE, CHECK_SHAPES, SHAPES = {shift}, {shapes}, [{{'tokens': 300, 'experts': 6}}]"
    variant = Target(name=MOE.name, source=f"{MOE.source}\n{changes}")
    source = (MOE_KERNELS / "sm_90_packed_scales.py").read_text()
    evidence = check(variant, source, with_profile=False)
    assert evidence.failure is None
    promotion = challenge(Entrant(job(variant, source, card), evidence), None)
    assert (promotion.failure, promotion.unsanitized) == (None, None)


def test_a_run_that_waited_is_tuned_when_resumed_on_a_gpu(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("profile: false")
    with monkeypatch.context() as without_gpu:
        without_gpu.setenv("CUDA_VISIBLE_DEVICES", "")
        assert (
            call("run", "--target", EXAMPLE, "--wait-for-gpu", "--config", "config.yaml", cwd=tmp_path)[0]
            == 3
        )
    status, run = call("resume", cwd=tmp_path)
    assert (status, run["status"]) == (0, "finished")
    assert run["best"]["speedups"].keys() == {"eager", "torch.compile", "seed, untuned"}
    assert run["best"]["speedups"]["seed, untuned"] >= 1


def test_a_launch_on_the_default_stream_is_timed_without_a_graph(card):
    source = running("with torch.cuda.stream(torch.cuda.default_stream()): return product(x, w)")
    evidence = measured(card, target(), source)
    assert (evidence.failure, evidence.timings["n=2048"].method) == (None, "cuda_events")


def test_inputs_that_are_drawn_through_a_cumulative_sum_are_the_same_in_both_processes(card):
    drawn = "torch.multinomial(torch.rand(2**22), n, replacement=True) % 2 + 0.5"
    assert measured(card, target(x=drawn), ELEMENTWISE).failure is None
