"""Running coroutines as tests, under asyncio's debug mode."""

import asyncio
import functools

from support import DEADLINE


def run(coroutine):
    """It also fails for whatever the loop would only have logged."""
    problems = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, what: problems.append(what))
        async with asyncio.timeout(3 * DEADLINE):
            return await coroutine

    result = asyncio.run(main(), debug=True)
    assert not problems
    return result


def in_a_loop(test):
    @functools.wraps(test)
    def run_test(*arguments, **options):
        run(test(*arguments, **options))

    return run_test


async def waiting(*calls):
    """Tasks for the calls, once each has run as far as it can."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.sleep(0)
    assert not any(task.done() for task in tasks)
    return tasks


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)
