"""Workers on an existing Ray cluster, whose nodes share no disk and may come and go.

A task may go to any node that is not known to be wrong for it, so a new node is used at once. A wrong one
says so instead of working, and is barred from then on.
"""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from harness import survey
from harness.errors import InputError, MachineError
from harness.evidence import Card, Wanted
from harness.jobs import Case, Job
from harness.machine import scratch_folder
from kernel_search.errors import NoGpu
from kernel_search.termination import sigterm_handler_kept
from kernel_search.workers.local import NO_STATISTICS
from kernel_search.workers.node import Answer, Errand, compile_to_go, entrance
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

POLL_SECONDS = 1.0
CONNECT_SECONDS = 10


@dataclass
class Node:
    """What Ray says of a node, and what our tasks have found there."""

    host: str = ""
    resources: dict[str, float] = field(default_factory=dict)
    """Empty once it has left."""
    useless: str = ""
    gpu_trouble: str = ""
    cards: set[Card] = field(default_factory=set)
    toolchain: str = ""

    def objection(self, gpu: Wanted | None) -> str:
        if self.useless or gpu is None:
            return self.useless
        return self.gpu_trouble or ", ".join(f"it has {c.name}" for c in self.cards if not gpu.fits(c))


class ClusterWorkers(Workers):
    def __init__(self, address: str, patience: float, say: Callable[[str], None]) -> None:
        super().__init__()
        self.patience, self.say = patience, say
        self.enter_context(_connected(address))
        self._task = as_task(entrance())
        self._nodes: dict[str, Node] = {}
        self._polled = 0.0
        self._missed: set[Wanted | None] = set()

    @property
    def cpus(self) -> int:
        return max(1, min(int(sum(node.resources["CPU"] for node in self._fit(None))), MOST_CPUS))

    def toolchain(self, card: Card | None) -> str:
        found = {node.toolchain for node in self._nodes.values() if card in node.cards}
        return " ".join(sorted(found)) or survey.toolchain_fingerprint()

    async def find_card(self, wanted: Wanted) -> Card | None:
        try:
            return (await self._submit(Errand(bool, (), wanted, {}))).card
        except NoGpu:
            return None

    def offers(self, wanted: Wanted) -> bool:
        return bool(self._fit(wanted))

    async def on_cpu(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        result: Result = (await self._submit(Errand(function, arguments, None, {}))).result
        return result

    async def on_gpu(
        self,
        card: Card,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        using: Iterable[Compiled] = (),
    ) -> Result:
        binaries = {entry: files for compiled in using for entry, files in compiled.binaries.items()}
        errand = Errand(function, arguments, Wanted(card.arch, card.name), binaries)
        result: Result = (await self._submit(errand)).result
        return result

    async def _compile(self, job: Job, cases: list[Case]) -> Compiled:
        return await self.on_cpu(compile_to_go, job, cases)

    async def _submit(self, errand: Errand) -> Answer:
        from ray import cloudpickle

        packed = cloudpickle.dumps(errand)
        while True:
            barred = ",".join(name for name, node in self._nodes.items() if node.objection(errand.gpu))
            selector = {"ray.io/node-id": f"!in({barred})"} if barred else {}
            task = self._task.options(**needs(bool(errand.gpu)), label_selector=selector)
            name, answer = await self._result(task.remote(survey.software_fingerprint(), packed), errand.gpu)
            self._learn(name, answer, errand.gpu)
            if isinstance(answer, Answer) and (not errand.gpu or errand.gpu.fits(answer.card)):
                return answer

    async def _result(self, reference: Any, gpu: Wanted | None) -> Any:
        """Ray would keep a task that has nowhere to go for ever."""
        future, last_fit = asyncio.wrap_future(reference.future()), time.monotonic()
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        with awaiting(reference):
            while not (await asyncio.wait([future], timeout=POLL_SECONDS))[0]:
                if self._fit(gpu):
                    last_fit = time.monotonic()
                    self._missed.discard(gpu)
                elif time.monotonic() - last_fit > self.patience:
                    raise (NoGpu if gpu else MachineError)(self._lack(gpu))
                elif gpu not in self._missed:
                    self._missed.add(gpu)
                    self.say(f"Waiting up to {self.patience:g} s, as {self._lack(gpu)}.")
            return future.result()

    def _learn(self, name: str, answer: Answer | str, gpu: Wanted | None) -> None:
        node = self._nodes.get(name) or self._poll()[name]
        before = node.objection(gpu)
        if isinstance(answer, str):
            node.useless = answer
        else:
            node.toolchain = answer.toolchain
            if answer.card:
                node.cards.add(answer.card)
            elif gpu:
                node.gpu_trouble = answer.trouble
        if (objection := node.objection(gpu)) != before:
            self.say(f"The node {node.host} is left out{' of measuring' * (not node.useless)}: {objection}.")

    def _fit(self, gpu: Wanted | None) -> list[Node]:
        """The nodes that may do."""
        nodes = self._poll() if time.monotonic() - self._polled > POLL_SECONDS else self._nodes
        resource = "GPU" if gpu else "CPU"
        return [n for n in nodes.values() if n.resources.get(resource, 0) >= 1 and not n.objection(gpu)]

    def _poll(self) -> dict[str, Node]:
        import ray

        for found in ray.nodes():
            node = self._nodes.setdefault(found["NodeID"], Node())
            node.host = f"{found['NodeManagerHostname']} ({found['NodeID'][:8]})"
            node.resources = found["Resources"] if found["Alive"] else {}
        self._polled = time.monotonic()
        return self._nodes

    def _lack(self, gpu: Wanted | None) -> str:
        objections = {why for node in self._nodes.values() if node.resources and (why := node.objection(gpu))}
        others = f" (of its nodes: {'; '.join(sorted(objections))})" if objections else ""
        return f"the cluster has no {gpu or 'usable CPU'}{others}"


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """A connection that the caller's own code has made is used, and left open."""
    os.environ.update(NO_STATISTICS)
    import ray

    if ray.is_initialized():
        yield
        return
    if address != "auto":
        _knock(address)
    try:
        # Workers put the driver's folder on their path, where a user's harness.py would hide ours.
        with scratch_folder() as folder, chdir(folder), sigterm_handler_kept():
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no one class for these.
        ray.shutdown()
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray spends minutes on an address at which nothing listens."""
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except ValueError:
        raise InputError(
            "--ray takes auto, or the head's HOST:PORT; from outside the cluster, use `ray job submit`"
        ) from None
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error
