"""Frames between two workers' couriers, over real sockets and real shared memory."""

import asyncio
import random
from collections import Counter

import pytest
import torch

from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import FetchFailed, Pages, PeerGone, Stripe
from kvrelay.sharing.blocks import Blocks
from kvrelay.sharing.broker import BrokerClient
from kvrelay.transfer import copier, shm, zmq
from kvrelay.transfer.transport import KvTransport
from tests.support.keeper import running_keeper

CPU = torch.device("cpu")


class End:
    def __init__(self, name, keeper):
        self.frames, self.gone, self.counts, self.lanes_used = [], [], Counter(), set()
        self.failures = []
        self.board = SocketManager(self._receive)
        self.courier = KvTransport(
            self.board,
            lambda _, pages, data: self.frames.append(
                (pages.first_page, None if data is None else data.tolist())
            ),
            lambda direction, route, size: self.counts.update([(direction, route)]),
        )
        self.courier.equip(CPU, keeper and Blocks(BrokerClient(keeper), CPU), name, 8192)

    def _receive(self, peer, message, payload):
        if isinstance(message, PeerGone):
            self.gone.append(self.courier.on_gone(peer))
            return
        if isinstance(message, FetchFailed):
            self.failures.append(message)
            return
        if isinstance(message, Stripe):
            self.lanes_used.add(peer)
        self.courier.receive(peer, message, payload)
        if (session := self.courier.lanes.session(peer)) and len(session.lanes) == zmq.LANES:
            self.peer = session.lanes[0]

    def send(self, frames):
        for number, values in frames:
            data = torch.tensor(values, dtype=torch.uint8)
            self.courier.send_pages(self.peer, Pages(0, number, 1, 0), data)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def random_frames(count):
    rng = random.Random(count)
    return [(number, list(rng.randbytes(rng.randrange(1, 3000)))) for number in range(count)]


@pytest.fixture
async def connect(monkeypatch):
    monkeypatch.setattr(zmq, "STRIPE_BYTES", 500)
    ends = []

    async def connect(*keepers):
        ends.extend(End(name, keeper) for name, keeper in zip("ab", keepers, strict=True))
        ends[1].courier.lanes.dial(ends[0].board.listen("127.0.0.1"))
        await until(lambda: all(hasattr(end, "peer") for end in ends))
        return ends

    yield connect
    for end in ends:
        end.courier.close()
        end.board.close()


async def test_stripes_use_every_lane_and_frames_keep_their_order_both_ways(connect):
    ends, frames = await connect(None, None), random_frames(60)
    for end in ends:
        end.send(frames)
    await until(lambda: all(len(end.frames) == len(frames) for end in ends))
    for end in ends:
        assert end.frames == frames
        assert len(end.lanes_used) == zmq.LANES


async def test_a_full_outbox_overflows_into_the_lanes_in_order_and_is_used_again(connect):
    with running_keeper() as keeper:
        (holder, receiver), frames = await connect(keeper, keeper), random_frames(30)
        holder.send(frames)
        await until(lambda: len(receiver.frames) == len(frames))
        assert receiver.frames == frames
        parked = receiver.counts["received", "outbox"]
        assert 0 < parked < len(frames)

        await until(lambda: not holder.courier.lanes.session(holder.peer).berths)
        holder.send([(0, [5] * 7000)])
        await until(lambda: len(receiver.frames) > len(frames))
        assert receiver.counts["received", "outbox"] == parked + 1


async def test_workers_of_different_launchers_use_the_lanes(connect):
    with running_keeper() as one, running_keeper() as other:
        holder, receiver = await connect(one, other)
        holder.send(random_frames(1))
        await until(lambda: receiver.frames)
    assert receiver.counts == {("received", "frames"): 1}


def break_down(*_, **__):
    raise RuntimeError("CUDA error: unspecified launch failure")


async def test_without_an_outbox_a_worker_warns_and_uses_the_lanes(connect, caplog):
    with running_keeper() as keeper:
        ends = await connect(keeper, f"{keeper}-absent")
        for end in ends:
            end.send(random_frames(1))
        await until(lambda: all(end.frames for end in ends))
    assert [end.counts["received", "frames"] for end in ends] == [1, 1]
    assert "Connection refused; --kv-transfer frames silences this" in caplog.text


@pytest.mark.parametrize("is_near", [False, True])
async def test_a_failed_copy_out_is_reported_and_frees_its_slot(connect, monkeypatch, is_near):
    with running_keeper() as keeper:
        holder, receiver = await connect(keeper, keeper if is_near else None)
        with monkeypatch.context() as patch:
            patch.setattr(copier.Event, "wait", break_down)
            holder.send([(0, [1] * 7000)])
            await until(lambda: receiver.failures)
        holder.send([(1, [2] * 7000)])
        await until(lambda: receiver.frames)
    assert receiver.frames == [(1, [2] * 7000)]
    assert receiver.counts == {("received", "outbox" if is_near else "frames"): 1}


@pytest.mark.parametrize("is_near", [False, True])
async def test_a_failed_copy_in_is_reported_and_frees_its_slot(connect, monkeypatch, is_near):
    with running_keeper() as keeper:
        holder, receiver = await connect(keeper, keeper if is_near else None)
        monkeypatch.setattr(*((shm, "take") if is_near else (torch, "empty")), break_down)
        holder.send([(0, [1] * 7000)])
        await until(lambda: receiver.frames)
        assert receiver.frames == [(0, None)]
        await until(lambda: not holder.courier.lanes.session(holder.peer).berths)


async def test_the_loss_of_any_lane_ends_the_session_at_both_ends(connect):
    holder, receiver = await connect(None, None)
    receiver.board.hang_up(f"{receiver.peer}#2")
    await until(lambda: holder.courier.lanes.probe_callers() or holder.gone)
    assert holder.gone[0] == holder.peer

    holder.board.close()
    await until(lambda: receiver.gone)
    assert receiver.gone == [receiver.peer]
    assert not any(end.courier.lanes.session(end.peer) for end in (holder, receiver))


async def test_a_frame_that_must_follow_a_message_takes_its_lane(connect):
    sender, receiver = await connect(None, None)
    for number in range(zmq.LANES):
        sender.courier.lanes.hold_frames_behind(sender.peer)
        sender.send([(number, [1])])
        await until(lambda count=number + 1: len(receiver.frames) == count)
    assert receiver.lanes_used == {receiver.peer}
