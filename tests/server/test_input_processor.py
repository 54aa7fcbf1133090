import asyncio
import threading

from server.http.request_memory import QueueMemory, Reservation, Spool
from server.requests.input_processor import InputProcessor


def test_a_small_body_passes_a_large_one_and_a_second_large_one_waits():
    release = threading.Event()

    def body(size):
        spool = Spool(Reservation(QueueMemory(2**30)))
        spool.write(bytes(size))
        return spool

    async def scenario():
        intake = InputProcessor(max_body_bytes=1600, upload_seconds=60)
        first = asyncio.create_task(intake.run(body(1600), lambda data: release.wait(60)))
        second = asyncio.create_task(intake.run(body(101), len))
        await asyncio.sleep(0)
        assert await intake.run(body(100), len) == 100
        assert not first.done() and not second.done()
        release.set()
        assert await asyncio.gather(first, second) == [True, 101]

    asyncio.run(scenario())
