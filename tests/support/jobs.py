"""Jobs and pretend workers for the gateway's scheduling."""

from hypothesis import strategies as st

from kvrelay.kvcache.hashing import page_hashes, token_array
from kvrelay.protocol.messages import Announce, Capacity, Sampling, Status
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.workers import WorkerView

PAGE = 4
paths = st.lists(st.integers(0, 1), max_size=5)


def make_job(path, **fields):
    """A page for each element of `path`, and one token more."""
    prompt = token_array([token for token in path for _ in range(PAGE)] + [0])
    names = page_hashes(b"root", prompt, PAGE)
    sampling = Sampling(max_tokens=2)
    return Job(
        prompt=prompt, root=b"root", names=names, page_size=PAGE, sampling=sampling, **fields
    )


def add_worker(dispatcher, name, pages=1000, sequences=8, step_tokens=64, local=0):
    status = Status("ready", capacity=Capacity(pages, sequences, step_tokens, local))
    worker = WorkerView(Announce(name, name.partition("-")[0], "host", 1, name), status)
    dispatcher.workers[name] = worker
    return worker
