from types import SimpleNamespace
from unittest.mock import Mock, call

import torch

from kvrelay.engine.host_memory import HostMemory
from tests.support.engines import make_runner


def test_pinned_slots_are_unregistered_after_their_copies_have_run(llama, monkeypatch):
    runner, cuda = make_runner(llama.folder, host_cache_gb=0.001), Mock()
    runner.device = SimpleNamespace(type="cuda")
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "check_error", Mock())
    memory = HostMemory(runner)
    (registration,) = cuda.mock_calls
    del memory
    address = registration.args[0]
    assert cuda.mock_calls[1:] == [call.synchronize(), call.cudaHostUnregister(address)]
