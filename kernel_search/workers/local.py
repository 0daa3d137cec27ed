"""Workers on this machine, under a Ray of their own that has no connection beyond loopback."""

import logging
import os
import re
import secrets
import site
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from harness import survey
from harness.binaries import cache_folder
from harness.errors import MachineError
from harness.evidence import Card, Wanted
from harness.machine import scratch_folder
from harness.sandbox import python_path
from kernel_search.termination import sigterm_handler_kept
from kernel_search.workers.pool import (
    MOST_CPUS,
    Arguments,
    Compiled,
    Result,
    Workers,
    as_task,
    awaiting,
    needs,
)

NO_STATISTICS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
# Despite its name, this works on Linux. Without it Ray takes a routable address even if given 127.0.0.1.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
TOKEN = secrets.token_hex(32)
"""Ray keeps the first that it sees for the life of the process, which may start it many times."""
OBJECT_STORE_BYTES = 2**27
AGENT = re.compile(r"ray::\w+Agent|[/_]agent(/main)?\.py")


class LocalWorkers(Workers):
    """Ray starts with the first task, so a run that has only models to talk to never pays for it."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self.say = say

    @cached_property
    def card(self) -> Card | None:
        return survey.find_card()

    @property
    def cpus(self) -> int:
        # One core is left to the process that is timing.
        return max(1, min(len(os.sched_getaffinity(0)) - bool(self.card), MOST_CPUS))

    def toolchain(self, card: Card | None) -> str:
        return survey.toolchain_fingerprint()

    async def find_card(self, wanted: Wanted) -> Card | None:
        if self.card and not wanted.fits(self.card):
            self.say(f"The {self.card.name} here is not used: it is no {wanted}.")
            return None
        return self.card

    async def on_cpu(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        result: Result = await self._submit(False, function, arguments)
        return result

    async def on_gpu(
        self,
        card: Card,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        using: Iterable[Compiled] = (),
    ) -> Result:
        result: Result = await self._submit(True, function, arguments)
        return result

    @cached_property
    def _task(self) -> Any:
        self.enter_context(local_ray(self.cpus, None if self.card else 0))
        return as_task(_call)

    async def _submit(self, gpu: bool, function: Callable[..., Any], arguments: Any) -> Any:
        reference = self._task.options(**needs(gpu)).remote(function, arguments)
        with awaiting(reference):
            return await reference


@contextmanager
def local_ray(cpus: int, gpus: int | None) -> Iterator[None]:
    """With `gpus` None, Ray counts them itself."""
    os.environ.update(NO_STATISTICS)
    import ray

    # Ray read LOOPBACK's variable as it was imported, which the caller may have done long ago.
    on_loopback = mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    with on_loopback, scratch_folder() as home:
        # Workers put the driver's folder on their path, where a user's harness.py would hide ours.
        with mock.patch.dict(os.environ, offline_environment(home)), chdir(home), sigterm_handler_kept():
            try:
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            except Exception as error:  # Ray raises a bare one when its processes are slow to start.
                ray.shutdown()
                raise MachineError(f"Ray did not start: {error}") from error
        try:
            with _agents_die_with_us():
                yield
        finally:
            ray.shutdown()


def offline_environment(home: Path) -> dict[str, str]:
    """For a Ray that stays on loopback: a scratch HOME, and the way back to what it needs of the real one."""
    # Unless it finds this file, the head asks cloud metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **NO_STATISTICS,
        **LOOPBACK,
        "HOME": str(home),
        "PYTHONPATH": python_path(),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": TOKEN,
        "TRITON_CACHE_DIR": str(cache_folder()),
    }


@contextmanager
def _agents_die_with_us() -> Iterator[None]:
    """If we are killed, all of Ray dies but its agents, which spend a minute trying to report that."""
    agents = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            parent = process.parent()
            if parent and parent.name() == "raylet" and AGENT.search(" ".join(process.cmdline()[:3])):
                agents.append(str(process.pid))
    script = 'read -r word || kill -KILL "$@" 2>/dev/null'
    with subprocess.Popen(
        ["sh", "-c", script, "sh", *agents], stdin=subprocess.PIPE, start_new_session=True
    ) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _call(function: Callable[..., Any], arguments: Any) -> Any:
    return function(*arguments)
