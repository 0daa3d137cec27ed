"""A real Ray cluster on loopback. Each node has folders of its own, and its GPU is simulated
unless the cluster is told otherwise.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from provider import Provider
from support import command, free_port, is_alive, tied, wait_until

from experiment_log.log import ExperimentLog
from kernel_search.run import Run
from kernel_search.workers.local import offline_environment

TESTS = Path(__file__).parent
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
CARD = "simulated sm_90"
# Under the switch that keeps Ray on loopback, `ray start` makes only heads.
JOIN = """
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
resources = dict(num_cpus=0, num_gpus=1, object_store_memory=2**27)
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=int(sys.argv[2]))
# In the head's folder, it would delete a job's files from under the driver, to unpack them again.
place = dict(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", temp_dir=os.environ["TMPDIR"])
node = Node(RayParams(**place, **resources, **ports))
print("Ray runtime started")
signal.pause()
"""


class Node:
    def __init__(self, cluster, arguments, card="", **environment):
        self.folder = Path(tempfile.mkdtemp(dir=cluster.folder))
        environment |= {"TMPDIR": str(self.folder), "TRITON_CACHE_DIR": str(self.folder / "cache")}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder / "inductor")  # Not the user's warm one.
        if cluster.simulated:
            path = f"{TESTS / 'simulated_node'}:{TESTS}:{cluster.environment['PYTHONPATH']}"
            environment |= {"SIMULATED_CARD": card, "CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": path}
        elif not card:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with (output := self.folder / "output").open("w") as file:
            self.process = psutil.Popen(
                tied(arguments, "TERM"),
                env=os.environ | cluster.environment | environment | {"PYTHONUNBUFFERED": "1"},
                cwd=self.folder,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        wait_until(lambda: "Ray runtime started" in output.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, output.read_text()

    @property
    def work(self):
        return (self.folder / "work").read_text().split() if (self.folder / "work").exists() else []

    def processes(self):
        """Also those that have lost their parents."""
        found = psutil.process_iter(["environ", "cmdline"])
        family = self.process.children(recursive=True) if is_alive(self.process) else []
        marked = [p for p in found if (p.info["environ"] or {}).get("TMPDIR") == str(self.folder)]
        return [process for process in {*marked, *family} if is_alive(process)]

    def sandboxes(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] if "harness.child.server" in process.cmdline() else []
        return found

    def kill(self, sparing=()):
        for process in set(self.processes()) - set(sparing):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Cluster:
    """The head has one CPU and no GPU; the nodes that join it, a GPU and no CPU."""

    def __init__(self, *head_options, simulated=True):
        self.simulated = simulated
        self.head_options = head_options or ["--include-dashboard=false"]

    def __enter__(self):
        self.folder, port = Path(tempfile.mkdtemp(prefix="ray-")), free_port()
        self.address, self.environment, self.nodes = f"127.0.0.1:{port}", offline_environment(self.folder), []
        options = ["--head", f"--port={port}", f"--ray-client-server-port={free_port()}", "--num-cpus=1"]
        options += ["--num-gpus=0", f"--temp-dir={self.folder}", f"--object-store-memory={2**27}"]
        options += [
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_port()}",
        ]
        self.head = Node(self, [*RAY, "start", "--block", *options, *self.head_options])
        return self

    def __exit__(self, *_):
        for node in [*self.nodes, self.head]:
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def join(self, card=CARD, **environment):
        self.nodes.append(
            Node(self, [sys.executable, "-c", JOIN, self.address, str(free_port())], card, **environment)
        )
        return self.nodes[-1]

    def driver(self, *arguments, prefix=()):
        """The command, with --json. What it says on the way goes to the file `said`."""
        said = Path(tempfile.mkdtemp(dir=self.folder), "said")
        with said.open("w") as file:
            driver = psutil.Popen(
                [*prefix, *command(*arguments, "--ray", self.address, "--json")],
                env=os.environ | self.environment | {"CUDA_VISIBLE_DEVICES": ""},
                stdout=subprocess.PIPE,
                stderr=file,
            )
        driver.said = said
        return driver

    def assert_no_kernel_is_left_running(self):
        wait_until(lambda: not any(node.sandboxes() for node in [self.head, *self.nodes]), 30)


def answer_from(provider: Provider, location, model):
    """Have the provider answer as a scripted model would. Returns the requests that it was sent in vain."""
    repeated = []

    def next_line(sent):
        log = ExperimentLog(location, read_only=True)
        runs = [Run(log, run_id) for run_id in log.run_ids()]
        prompt = sent["messages"][0]["content"]
        asked = [(run, r) for run in runs for r in run.requests.values() if r.prompt == prompt]
        run, request = next((pair for pair in asked if pair[1].id not in pair[0].replies), asked[0])
        repeated.extend([request.id] * (request.id in run.replies))
        return model.answer(request, None)

    provider.next_line = next_line
    return repeated
