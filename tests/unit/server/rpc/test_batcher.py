"""Batching and cancellation of the messages that wait for a worker thread."""

import asyncio
import threading

import pytest

from mefa_server.rpc.scheduling import Batcher


def test_waiting_work_is_batched_and_overtakes_a_slow_batch():
    released, batches = threading.Event(), []

    def work(items):
        batches.append(items)
        if items == ["slow"]:
            assert released.wait(30)
        return [ValueError(item) if item == "bad" else item.upper() for item in items]

    async def submit_all():
        batcher = Batcher(lambda items: asyncio.to_thread(work, items))
        slow = asyncio.create_task(batcher.submit("slow"))
        while not batches:
            await asyncio.sleep(0.01)
        rest = await asyncio.gather(*map(batcher.submit, ["a", "bad", "b"]), return_exceptions=True)
        released.set()
        return [await slow, *rest]

    assert repr(asyncio.run(submit_all())) == "['SLOW', 'A', ValueError('bad'), 'B']"
    assert batches == [["slow"], ["a", "bad", "b"]]


@pytest.mark.slow
def test_a_cancelled_message_leaves_the_queue():
    async def run():
        processed, release = [], asyncio.Event()

        async def work(items):
            await release.wait()
            processed.extend(items)
            return items

        batcher = Batcher(work)
        calls = [asyncio.create_task(batcher.submit(number)) for number in range(40)]
        await asyncio.sleep(0.01)
        for call in calls:
            call.cancel()
        await asyncio.sleep(0.01)
        still_open = sum(not call.done() for call in calls)
        release.set()
        await asyncio.gather(*calls, return_exceptions=True)
        return still_open, len(processed)

    assert asyncio.run(run()) == (32, 32)
