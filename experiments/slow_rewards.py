"""Rewards that sleep, to stand for a remote judge whose answers are now and then slow."""

import asyncio
import random

from jaxrl4llm.rewards import last_number


async def slowly_exact(completion: str, answer: str) -> float:
    """Takes 0.1 seconds at the median, for a tiny model."""
    await _sleep(0.1, completion + answer)
    return float(completion == answer)


async def slowly_last_number(completion: str, answer: str, prompt: object) -> float:
    """Takes a second at the median, for the quickstart."""
    await _sleep(1.0, completion + answer)
    return last_number(completion, answer, prompt)


async def _sleep(median: float, seed: str) -> None:
    """Sleeps for a log-normal time, of at most ten times its median."""
    await asyncio.sleep(median * min(random.Random(seed).lognormvariate(0, 1), 10))
