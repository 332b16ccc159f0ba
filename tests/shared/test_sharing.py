"""The launcher's keeper, with real sockets and real shared memory."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from kvrelay.options import ClusterOptions
from kvrelay.sharing import blocks as blocks_module
from kvrelay.sharing import host
from kvrelay.sharing.blocks import Blocks, SharedWeights
from kvrelay.sharing.broker import BrokerClient
from kvrelay.transfer.shm import HEADER_BYTES, StagingBuffer, take
from kvrelay.weights.checkpoint import Checkpoint
from kvrelay.weights.loader import Storage
from kvrelay_cli.launcher.gpu_assignment import assign_gpus
from kvrelay_kernels import reference
from tests.support.engines import load_model, qkv_weight
from tests.support.keeper import running_keeper
from tests.support.server import wait_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GIVE_AND_DIE = """
import os, sys, torch
from kvrelay.sharing.blocks import Blocks
from kvrelay.sharing.keeper import KeeperClient
blocks = Blocks(KeeperClient(sys.argv[1]), torch.device(sys.argv[2]))
blocks.give("weight", torch.arange(200, dtype=torch.uint8))
lent = blocks.lend("outbox", 100)
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def keeper():
    with running_keeper() as address:
        yield address


def connect(keeper, device="cpu"):
    return Blocks(BrokerClient(keeper), torch.device(device))


@pytest.mark.parametrize("device", DEVICES)
def test_a_gift_outlives_its_giver_and_a_loan_does_not(keeper, device):
    assert subprocess.run([sys.executable, "-c", GIVE_AND_DIE, keeper, device]).returncode == -9
    blocks = connect(keeper, device)
    assert blocks.find("weight", 200).tolist() == list(range(200))
    wait_for(lambda: blocks.find("outbox", 100) is None, "the loan's end", timeout=10)


def test_the_first_offer_stands_and_no_descriptor_leaks(keeper):
    first, second = connect(keeper), connect(keeper)
    first.give("weight", torch.ones(8, dtype=torch.uint8))
    second.find("weight", 8)
    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(20):
        second.give("weight", torch.zeros(8, dtype=torch.uint8))
        assert second.find("weight", 8).tolist() == [1] * 8
    assert psutil.Process().num_fds() <= before


def test_two_models_read_one_copy_of_every_tensor(keeper, llama, monkeypatch):
    monkeypatch.setattr(blocks_module, "MIN_SHARED_CPU_BYTES", 1)
    folder = Path(llama.folder)

    def load():
        shared = SharedWeights(connect(keeper))
        weights = Checkpoint(folder, torch.device("cpu"), torch.float16)
        model = load_model(
            read_model_info(folder), weights, reference, storage=Storage(keep=shared.keep)
        )
        return model, shared

    (first, shared), (second, _) = load(), load()
    assert shared.nbytes == 2 * sum(each.numel() for each in llama.model.parameters())
    qkv_weight(first, 1).fill_(7)  # which a GPU would refuse
    assert (qkv_weight(second, 1) == 7).all()


def test_a_worker_whose_files_have_changed_keeps_its_own_and_harms_nobody(keeper):
    size = blocks_module.MIN_SHARED_BYTES
    old = SharedWeights(connect(keeper)).keep(torch.ones(size))
    late = SharedWeights(connect(keeper))
    assert (late.keep(torch.zeros(size)) == 0).all()
    assert (old == 1).all()
    assert late.nbytes == 0


@pytest.mark.parametrize(("start", "size"), [(0, 2**17), (0, 2**17 + 3), (3, 2**17)])
def test_weights_are_compared_to_the_last_byte_of_the_last_slice(keeper, monkeypatch, start, size):
    monkeypatch.setattr(blocks_module, "COMPARED_BYTES", 2**12)
    weight = torch.ones(start + size, dtype=torch.uint8)[start:]
    first, same, other = (SharedWeights(connect(keeper)) for _ in range(3))
    first.keep(weight)
    same.keep(weight)
    weight[-1] = 2
    other.keep(weight)
    assert (first.nbytes, same.nbytes, other.nbytes) == (size, size, 0)


def test_a_mapping_needs_no_open_descriptor_and_no_os_memfd_create(keeper, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    blocks = connect(keeper)
    blocks.give("weight", torch.ones(8, dtype=torch.uint8))
    before = psutil.Process().num_fds()
    mappings = [blocks.find("weight", 8) for _ in range(20)]
    assert psutil.Process().num_fds() <= before
    assert torch.cat(mappings).tolist() == [1] * 160


@pytest.mark.parametrize("size", [5, 2**20 + 1, 2**21, 2**21 + 1, 3 * 2**20 + 7])
def test_weights_of_any_size_begin_on_a_huge_page_and_are_unmapped_after_use(keeper, size):
    weight = torch.randint(256, (size,), dtype=torch.uint8)
    blocks = connect(keeper)
    blocks.give("weight", weight)
    shared, private = blocks.find("weight", size), host.copy_to_huge_pages(weight)
    assert torch.equal(shared, weight) and torch.equal(private, weight)
    assert shared.data_ptr() % host.HUGE_PAGE_BYTES == 0
    assert private is weight if size == 5 else private.data_ptr() % host.HUGE_PAGE_BYTES == 0

    start = f"{shared.data_ptr():x}-"

    def is_mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return any(line.startswith(start) and "memfd:kvrelay" in line for line in lines)

    last_byte = shared[-1:]
    del shared
    assert is_mapped()
    del last_byte
    assert not is_mapped()


@pytest.mark.parametrize("error", [OSError("no memfd"), StartupError("no memfd; advice")])
def test_a_worker_that_cannot_share_warns_once_and_keeps_its_own(
    keeper, monkeypatch, caplog, error
):
    monkeypatch.setattr(host, "create", Mock(side_effect=error))
    shared, weight = SharedWeights(connect(keeper)), torch.ones(2**16)
    assert shared.keep(weight) is shared.keep(weight) is weight
    assert shared.nbytes == 0
    (warning,) = caplog.messages
    assert warning.endswith("no memfd; --no-share-memory silences this")


def test_on_cpu_each_rank_shares_its_own_part(keeper, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in (0, 1, 1, 0):
        monkeypatch.setattr(torch.distributed, "get_rank", Mock(return_value=rank))
        shared, part = SharedWeights(connect(keeper)), torch.full((2**16,), rank)
        shared.keep(part)
        assert shared.nbytes == part.nbytes


@given(st.lists(st.one_of(st.integers(1, 1500), st.integers(-5, 0)), max_size=40))
def test_a_parked_frame_is_taken_whole_or_not_at_all(actions):
    block = torch.zeros(4096, dtype=torch.uint8)
    outbox, held, released = StagingBuffer(block), [], []
    for number, action in enumerate(actions, 1):
        if action > 0:
            data = torch.full((action,), number, dtype=torch.uint8)
            if berth := outbox.stage(data):
                held.append((berth, data))
            else:
                assert held, "an empty outbox has room"
        elif held:
            released.append(held.pop(action % len(held)))
            outbox.release(released[-1][0])
        assert all(torch.equal(take(block, berth), data) for berth, data in held)
        for berth, data in released:  # by a peer that was wrongly thought to be gone
            assert (late := take(block, berth)) is None or torch.equal(late, data)
    assert all(berth.offset % HEADER_BYTES == 0 for berth, _ in held)


@pytest.mark.parametrize(
    ("prefill", "decode", "gpus", "ranks", "expected"),
    [
        (1, 1, "", 1, [(None, 2), (None, 2)]),
        (1, 1, "3", 1, [("3", 2), ("3", 2)]),
        (1, 2, "0123", 1, [("0", 1), ("1", 1), ("2", 1)]),
        (1, 2, "01", 1, [("0", 2), ("1", 1), ("0", 2)]),
        (1, 1, "012", 2, [("0,1", 2), ("0,1", 2)]),
        (1, 1, "4567", 2, [("4,5", 1), ("6,7", 1)]),
    ],
)
def test_workers_get_gpus_of_their_own_while_there_are_enough(
    prefill, decode, gpus, ranks, expected
):
    seats = assign_gpus(ClusterOptions(prefill=prefill, decode=decode), gpus, ranks)
    cards = [seat.environment.get("CUDA_VISIBLE_DEVICES") for seat in seats]
    assert [(card, seat.share.workers) for card, seat in zip(cards, seats, strict=True)] == expected
    for card in cards:
        together = [seat for each, seat in zip(cards, seats, strict=True) if each == card]
        assert sum(seat.share.pool for seat in together) == pytest.approx(1)
        assert together[-1].share.with_prefill == (together[0].role == "prefill")
