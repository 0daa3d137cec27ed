"""A search that never runs out of ideas, for timing the driver. Its replies and its GPU are simulated."""

import asyncio
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulation import ScriptedModel, SimulatedWorkers, insert


class Delays:
    """Each wait is drawn evenly from a half to one and a half times its mean."""

    def __init__(self) -> None:
        self.chance = random.Random(0)
        self.spans: list[tuple[float, float]] = []

    async def wait(self, mean: float) -> None:
        began, length = time.monotonic(), mean * self.chance.uniform(0.5, 1.5)
        self.spans.append((began, began + length))
        await asyncio.sleep(length)


class EndlessModel(ScriptedModel):
    """It opens with two ideas for each lane, and adds one for each that closes."""

    def __init__(self, delays: Delays, seconds: float) -> None:
        super().__init__()
        self.delays, self.seconds, self.ideas = delays, seconds, 0

    async def complete(self, order: Any) -> Any:
        completion = await super().complete(order)
        await self.delays.wait(self.seconds)
        return completion

    def answer(self, request: Any, order: Any) -> str:
        if request.role == "coder":
            return self.kernel(request.topic)
        if request.role == "judge":
            return super().answer(request, order)
        short = 2 * self.run.settings.lanes + len(self.run.plans) - self.ideas
        first, self.ideas = self.ideas, self.ideas + max(1, short)
        return json.dumps({"edits": [insert(f"idea{number}") for number in range(first, self.ideas)]})

    def kernel(self, topic: str) -> str:
        return f"run = {self.delays.chance.uniform(50, 150):.1f}\n# {topic}\n"


class SlowWorkers(SimulatedWorkers):
    """As many CPUs and GPUs as are asked for."""

    def __init__(self, delays: Delays, seconds: float) -> None:
        super().__init__()
        self.delays, self.seconds = delays, seconds

    async def on_gpu(self, *arguments: Any, **keywords: Any) -> Any:
        await self.delays.wait(self.seconds)
        return await super().on_gpu(*arguments, **keywords)
