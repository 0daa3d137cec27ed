"""Real processes die, on a Ray cluster of a head and two nodes. GPUs are simulated, and replies scripted."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil
import pytest
from cluster import Cluster, answer_from
from postgres import PASSWORD
from simulation import ScriptedModel, new_run, usual_settings
from support import EXAMPLE, before_launch, is_alive, wait_until

from experiment_log.log import ExperimentLog
from harness.target import Outline
from kernel_search.run import Run

IDEAS = {name: [90 - 10 * n, "typo", "wrong", 200] for n, name in enumerate("abcdef")}


@pytest.fixture(scope="module")
def head():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    while sum(is_alive(node.process) for node in head.nodes) < 2:
        head.join()
    yield head
    head.assert_no_kernel_is_left_running()


class Trial:
    """A search of 3 candidates for each idea, and what must hold of it whatever befalls it."""

    def __init__(self, cluster, server, location, ideas=2):
        self.cluster, self.location, self.ideas = cluster, location, dict(list(IDEAS.items())[:ideas])
        self.run = new_run(location, settings=usual_settings("openai/scripted", max_candidates=100))
        self.repeated = answer_from(server, location, ScriptedModel(**self.ideas))
        self.seen = []

    def driver(self, **options):
        return self.cluster.driver("resume", "--log", self.location, **options)

    def look(self):
        """How many rows there are. All that were there before must still be."""
        rows = self.run.log.events(self.run.id)
        assert rows[: len(self.seen)] == self.seen
        self.seen = rows
        return len(rows)

    def finish(self, driver=None):
        with driver or self.driver() as driver:
            summary = json.load(driver.stdout)
        assert (driver.wait(), summary.get("status")) == (0, "finished"), driver.said.read_text()
        self.look()
        names = ["seed", *(f"{idea}/{number}" for idea in self.ideas for number in (1, 2, 3))]
        assert Counter(candidate["name"] for candidate in summary["candidates"]) == Counter(names)
        assert summary["failures"] == dict.fromkeys(("compile", "wrong_output"), len(self.ideas))
        assert summary["best"]["score_us"] == pytest.approx(min(t[0] for t in self.ideas.values()) / 2)
        assert self.repeated == []


@pytest.mark.parametrize(
    ("database", "kills", "ideas"),
    [
        ("sqlite", 2, 2),
        pytest.param("sqlite", 20, 6, marks=pytest.mark.slow),
        pytest.param("postgres", 20, 6, marks=pytest.mark.slow),
    ],
)
def test_a_driver_is_killed_at_seeded_moments(cluster, server, request, tmp_path, database, kills, ideas):
    location = (
        tmp_path / "log.db" if database == "sqlite" else request.getfixturevalue(database).new_database()
    )
    trial, chance = Trial(cluster, server, location, ideas), random.Random(database)
    for _ in range(kills):
        rows, pause = trial.look() + chance.randint(1, 9), chance.uniform(0, 0.02)
        with trial.driver() as driver:
            wait_until(lambda rows=rows: trial.look() >= rows)
            time.sleep(pause)
            family = driver.children(recursive=True)
            driver.kill()
        assert driver.wait() == -signal.SIGKILL
        wait_until(lambda family=family: trial.run.status == "waiting" and not any(map(is_alive, family)), 30)
    trial.finish()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda s: s.name)
def test_a_worker_and_then_a_node_die_in_mid_measurement_and_then_comes_a_signal(cluster, tmp_path, ending):
    """The kernel is real. Its nodes fail the test if they have to compile it."""
    (calls := tmp_path / "calls").mkdir()
    wait = f"open({str(calls)!r} + f'/{{os.getpid()}}', 'w'); "
    wait += f"os.path.exists({str(tmp_path / 'go')!r}) or time.sleep(200)"
    kernel = before_launch(f"import os, time\n    if os.environ['TRITON_INTERPRET'] == '1': {wait}")
    small = ["rows=3 columns=1000"]
    run = new_run(
        log := tmp_path / "log.db",
        kernel,
        outline=Outline(shapes=small, check_shapes=[], small_shapes=small),
        settings=usual_settings("none", tuning_rounds=0, profile=False),
    )

    def next_measurement():
        (file,) = wait_until(lambda: list(calls.iterdir()) or driver.poll() is not None)
        file.unlink()
        return psutil.Process(int(file.name))

    with cluster.driver("resume", "--log", log) as driver:
        (first := next_measurement()).parent().parent().kill()
        second = next_measurement()
        (node,) = [node for node in cluster.nodes if second in node.sandboxes()]
        node.kill(sparing=node.sandboxes())
        third = next_measurement()
        assert (is_alive(first), is_alive(second), is_alive(third)) == (False, False, True)
        driver.send_signal(ending)
        assert json.load(driver.stdout)["reasons"] == ["it was interrupted"]
    assert driver.wait() == 130
    cluster.assert_no_kernel_is_left_running()

    (tmp_path / "go").touch()
    with cluster.driver("resume", "--log", log) as driver:
        (candidate,) = json.load(driver.stdout)["candidates"]
    assert (driver.wait(), candidate["verified_on"]) == (0, "simulated")
    assert [event.stage for _, event in run.log.events(run.id) if event.kind == "checked"] == ["untuned"]


def test_the_database_stops_for_a_while_with_a_reply_on_its_way(cluster, server, postgres):
    trial = Trial(cluster, server, postgres.new_database())
    answer, held, release = server.next_line, threading.Event(), [threading.Event(), threading.Event()]

    def answer_late(request):
        line = answer(request)
        held.set()
        release[len(server.requests) > 1].wait(100)
        return line

    server.next_line = answer_late
    driver = trial.driver()
    assert held.wait(100)
    trial.look()
    postgres.stop()
    try:
        release[0].set()
        wait_until(lambda: "does not answer" in driver.said.read_text())
        time.sleep(2)
    finally:
        postgres.start()
    wait_until(lambda: len(server.requests) > 1)
    assert Run(ExperimentLog(trial.location)).status == "running"
    release[1].set()
    trial.finish(driver)
    trial.run.refresh()
    assert len(server.requests) == len(trial.run.replies)
    assert PASSWORD not in driver.said.read_text()


@pytest.fixture
def small_disk(tmp_path, lacking):
    """A folder of 16 MiB; how to run a command that sees it; and where this process finds it."""
    (folder := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m small "$0" && echo mounted && read -r word'
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        lacking("a disk is made with unshare and nsenter, which are not installed")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-Urm", "sh", "-c", script, folder], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no user namespaces, in which to mount a small disk")
        prefix = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield folder, prefix, folder.joinpath(f"/proc/{holder.pid}/root{folder}")


def fill(folder, leaving=0):
    (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - leaving))


@pytest.mark.slow
def test_the_disk_of_the_log_fills_up(cluster, server, tmp_path, small_disk):
    folder, prefix, seen_here = small_disk
    trial = Trial(cluster, server, log := tmp_path / "log.db")
    shutil.copy(log, seen_here)
    answer = server.next_line

    def answer_from_a_copy(request):
        with lock:
            subprocess.run([*prefix, sys.executable, "-c", backup, folder / "log.db", log], check=True)
            return answer(request)

    lock, server.next_line = threading.Lock(), answer_from_a_copy
    backup = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"
    fill(seen_here, leaving=150_000)
    with cluster.driver("resume", "--log", folder / "log.db", prefix=prefix) as driver:
        assert "disk is full" in json.load(driver.stdout)["error"]
    assert (driver.wait(), len(server.requests) > 0) == (3, True)
    assert "Traceback" not in driver.said.read_text()

    with lock:
        trial.look()
        for file in seen_here.glob("log.db*"):
            shutil.copy(file, tmp_path)
        server.next_line = answer
    trial.finish()


@pytest.mark.slow
def test_a_full_disk_is_never_held_against_a_kernel(small_disk):
    folder, prefix, seen_here = small_disk
    script = """
import pathlib, shutil, tempfile
from support import KERNEL, RMSNORM
from harness.check import check
from harness.errors import MachineError
filler = pathlib.Path(tempfile.gettempdir(), "filler")
for leaving in (0, 8192, 16384, 24576, 40960, 65536):
    filler.unlink(missing_ok=True)
    filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free - leaving))
    try:
        print(check(RMSNORM, KERNEL).verdict)
    except MachineError:
        print("the machine")
filler.unlink()
print(check(RMSNORM, KERNEL).verdict)
"""
    places = {
        "TMPDIR": str(folder),
        "TRITON_CACHE_DIR": str(folder / "cache"),
        "PYTHONPATH": str(EXAMPLE.parents[1] / "tests"),
    }
    printed = subprocess.check_output([*prefix, sys.executable, "-c", script], env=os.environ | places)
    assert printed.decode().splitlines() == ["the machine"] * 6 + ["passed"]
    assert [path.name for path in seen_here.glob("kernel-search-*")] == []
