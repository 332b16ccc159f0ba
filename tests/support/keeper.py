import asyncio
import threading
from contextlib import contextmanager

from kvrelay.sharing.broker import DescriptorBroker


@contextmanager
def running_keeper():
    """Yields the address of a keeper on a thread of its own, as its clients block."""
    keeper, loop = DescriptorBroker(), asyncio.new_event_loop()
    loop.call_soon(keeper.start)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield keeper.address
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
