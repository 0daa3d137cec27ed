"""The servers that the tests start end with them, even where no fixture gets to tidy up."""

import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from cluster import TESTS
from support import is_alive, wait_until

STARTER = """
import time
from cluster import Cluster
from postgres import Postgres
with Postgres() as database, Cluster() as cluster:
    cluster.join()
    print(database.folder, cluster.folder, sep="\\n", flush=True)
    time.sleep(300)
"""


def working_in(folder):
    found = psutil.process_iter(["cwd"])
    return [p for p in found if (p.info["cwd"] or "").startswith(folder) and is_alive(p)]


@pytest.mark.slow
@pytest.mark.usefixtures("postgres")  # It skips where there is none to start.
def test_a_killed_test_leaves_no_server_running():
    with psutil.Popen([sys.executable, "-c", STARTER], cwd=TESTS, stdout=subprocess.PIPE, text=True) as tests:
        folders = [tests.stdout.readline().strip() for _ in range(2)]
        running = [working_in(folder) for folder in folders if folder]
        tests.kill()
    assert len(running) == 2 and all(running)
    try:
        wait_until(lambda: not any(map(working_in, folders)), 60)
    finally:
        for folder in folders:
            for process in working_in(folder):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            shutil.rmtree(folder, ignore_errors=True)
