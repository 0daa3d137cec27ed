"""What an export does only on a GPU: CUDA graphs, and timing itself as the harness does."""

import warnings

import pytest
import torch
from exports import PREPARING, as_user, install, log_evidence, own_test, write_log
from support import EXAMPLE, KERNEL, call, edit, target_with
from verdicts import job, measured

from harness import sandbox
from harness.child import execute, operation, timing
from kernel_search import export_kernel
from kernel_search.export.shipped import test_operator as shipped_test


def test_a_packages_own_test_has_the_timing_constants_of_the_harness():
    assert shipped_test.TIMING_SEED == operation.TIMING_SEED
    assert shipped_test.HEAD_START_CYCLES == timing.HEAD_START_CYCLES
    assert shipped_test.BACKLOG == timing.BACKLOG
    assert shipped_test.BRIEF_US == execute.BRIEF_US
    assert shipped_test.MOVABLE_BYTES == execute.MOVABLE_BYTES
    assert shipped_test.MOST_HELD_BYTES == execute.MOST_HELD_BYTES


def a_checkpoints_tensors_go_to_the_kernel():
    import mxfp4_moe_kernel as package

    warnings.simplefilter("error", package.FallbackWarning)
    with torch.device("cuda"):
        inputs = package.target.make_inputs(tokens=300, experts=32)
    stored = {n: x.unflatten(2, (90, 16)) if n.endswith("blocks") else x for n, x in inputs.items()}
    layer = package.prepare(*list(stored.values())[3:])
    out = layer(*list(stored.values())[:3])
    assert package.target.compare(out, package.target.reference(**inputs)) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("target", [EXAMPLE, "mxfp4_moe"], ids=["rmsnorm", "mxfp4_moe"])
def test_on_a_gpu_it_is_right_in_cuda_graphs_and_takes_the_logged_time(tmp_path, target):
    assert call("run", "--target", target, cwd=tmp_path)[0] == 0
    assert call("show", cwd=tmp_path)[1]["best"]["speedups"]["seed, untuned"] >= 1
    done = call("export", "--out", "out", cwd=tmp_path)[1]
    site = install(tmp_path / "out", tmp_path / "site")
    with sandbox.alone("gpu"):
        assert own_test(site, done["package"], interpret=False).endswith("\nOK\n")
        if target == "mxfp4_moe":
            as_user(site, a_checkpoints_tensors_go_to_the_kernel, interpret=False)


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_of_a_few_microseconds_takes_the_time_that_was_logged(tmp_path, card):
    target = target_with('SHAPES = [{"rows": 64, "columns": 2048}]')
    evidence = measured(card, target, KERNEL)
    assert evidence.score_us < 10
    log = log_evidence(tmp_path / "log.db", target, job(target, KERNEL, card).outline, KERNEL, evidence)
    package = export_kernel(log=log, out=tmp_path).package
    with sandbox.alone("gpu"):
        assert own_test(tmp_path, package, interpret=False).endswith("\nOK\n")


def only_some_places_are_held():
    from rmsnorm_kernel.test_operator import OperatorTest

    test = OperatorTest()
    test.setUp()
    calls = test.calls_to_time("rows=4 columns=64", in_graph=True)
    assert (len(calls), 1 < len(set(calls)) <= 9) == (30, True)
    assert torch.cuda.max_memory_reserved() < 3 * 2**30


@pytest.mark.gpu
def test_on_a_gpu_timing_a_brief_kernel_with_a_large_workspace_holds_bounded_memory(tmp_path, card):
    source = edit(PREPARING, "    return launch(", "    x.new_empty(2**26)  # 256 MiB\n    return launch(")
    export_kernel(log=write_log(tmp_path / "log.db", source=source, arch=card.arch), out=tmp_path)
    as_user(tmp_path, only_some_places_are_held, interpret=False)


def the_compilers_own_cuda_graphs_work():
    import rmsnorm_kernel as package

    warnings.simplefilter("error", package.FallbackWarning)
    warnings.simplefilter("error", package.UnpreparedWarning)
    weight = torch.randn(64, device="cuda")
    layer = torch.compile(package.prepare(weight), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(4, 64, device="cuda")
        torch.testing.assert_close(layer(x), package.target.reference(x, weight))


@pytest.mark.gpu
def test_on_a_gpu_prepared_weights_work_under_reduce_overhead(tmp_path, card):
    export_kernel(log=write_log(tmp_path / "log.db", arch=card.arch), out=tmp_path)
    as_user(tmp_path, the_compilers_own_cuda_graphs_work, interpret=False)
