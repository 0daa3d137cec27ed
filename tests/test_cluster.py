"""Runs on a cluster whose nodes come and go. Replies are scripted; GPUs are simulated in all but one test."""

import json
import shutil
import threading

import pytest
from cluster import Cluster, answer_from
from simulation import ScriptedModel, new_run, usual_settings
from support import EXAMPLE, free_port, invoke, wait_until

from experiment_log.log import ExperimentLog
from kernel_search.run import Run


@pytest.mark.slow
def test_a_run_says_that_it_has_no_gpu_and_uses_the_right_one_as_it_joins(tmp_path, server):
    settings = usual_settings("openai/scripted", wait_for_gpu=True, node_wait=2, max_candidates=2)
    run = new_run(log := tmp_path / "log.db", settings=settings)
    answer_from(server, log, ScriptedModel(tiles=[80, 70]))
    answer, joined = server.next_line, threading.Event()
    server.next_line = lambda request: joined.wait(200) and answer(request)
    with Cluster() as cluster:
        wrong = cluster.join("older sm_80")
        with cluster.driver("resume", "--log", log) as driver:
            wait_until(lambda: server.requests)
            assert "the cluster has no sm_90 GPU (of its nodes: it has older)" in driver.said.read_text()
            right = cluster.join()
            wait_until(lambda: run.refresh() or run.best)
            joined.set()
            summary = json.load(driver.stdout)
        assert (driver.wait(), summary["card"]["name"]) == (0, "simulated")
        assert [c["score_us"] for c in summary["candidates"]] == pytest.approx([50, 40, 35])
        assert (wrong.work, set(cluster.head.work)) == ([], {"compile_kernel", "interpret"})
        assert set(right.work) == {"time_baseline", "measure", "sweep", "challenge", "profile"}

        # The same architecture is not enough for a run that has met a card, nor the card with other software.
        right.kill()
        others = [cluster.join("other sm_90"), cluster.join(SIMULATED_SOFTWARE="older")]
        run.refresh()
        run.propose("late", "run = 10")
        with cluster.driver("resume", "--log", log) as driver:
            summary = json.load(driver.stdout)
        assert (driver.wait(), summary["candidates"][-1]["score_us"]) == (3, None)
        assert "resume with a free simulated GPU" in summary["reasons"][0]
        assert all(why in driver.said.read_text() for why in ("it has other", "differs from the driver's"))
        assert [node.work for node in others] == [[], []]


@pytest.mark.gpu
def test_a_batch_is_compiled_on_a_node_with_no_gpu_and_measured_on_one_that_joins(tmp_path, card):
    for name, kernel in (("by_triton", "seed.py"), ("by_nvrtc", "in_cuda.py")):
        (tmp_path / name / "kernels").mkdir(parents=True)
        shutil.copy(EXAMPLE / "target.py", tmp_path / name)
        shutil.copy(EXAMPLE / "kernels" / kernel, tmp_path / name / "kernels" / "seed.py")
    (listing := tmp_path / "night.yaml").write_text(
        "targets: [by_*]\ntuning_rounds: 1\nnode_wait: 200\nprofile: false\n"
    )
    log, dumps = tmp_path / "log.db", tmp_path / "compiled"
    with Cluster(simulated=False) as cluster, cluster.driver("batch", listing, "--log", log) as driver:
        wait_until(lambda: "the cluster has no" in driver.said.read_text())
        # Triton dumps what it compiles, and not what it finds in its cache.
        node = cluster.join(TRITON_KERNEL_DUMP="1", TRITON_DUMP_DIR=str(dumps))
        driver.communicate()
        assert driver.returncode == 0, driver.said.read_text()
        made, used = (
            {(path.parent.name, path.name) for path in (each.folder / "cache").glob("*/*.cubin")}
            for each in (cluster.head, node)
        )
        cluster.assert_no_kernel_is_left_running()
    ours = {(entry, name) for entry, name in used if name in ("_rmsnorm.cubin", "kernel.cubin")}
    assert (ours <= made, len({name for _, name in ours})) == (True, 2)
    compiled_there = {path.stem for path in dumps.glob("*/*.ttir")}
    assert compiled_there  # By torch.compile, for its baseline.
    assert "_rmsnorm" not in compiled_there
    opened = ExperimentLog(log, read_only=True)
    runs = [Run(opened, run_id) for run_id in opened.run_ids()]
    assert [(run.card, run.best.score_us > 0) for run in runs] == [(card, True)] * 2


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("127.0.0.1:{port}", "no Ray cluster answers"),
        ("ray://127.0.0.1:{port}", "HOST:PORT"),
        ("", "HOST:PORT"),
    ],
)
def test_a_wrong_address_is_refused_at_once(tmp_path, address, cause):
    log = tmp_path / "log.db"
    result = invoke("run", "--target", EXAMPLE, "--ray", address.format(port=free_port()), "--log", log)
    assert (result.exit_code, cause in result.stderr, log.exists()) == (2, True, False)
