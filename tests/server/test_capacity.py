"""A request's decoding is charged to the server's memory, for as long as it is held."""

import asyncio
import threading
from functools import partial

import pytest

from tests.support.servers import eventually
from turnout.multimodal.memory_budget import reserve_memory
from turnout.server.capacity import Amount, Capacity
from turnout.server.errors import ApiError
from turnout.server.media_pool import MediaPool


def decode(working, decoded=0, during=lambda: None):
    with reserve_memory(working, decoded):
        return during()


async def request(capacity, build, body=10):
    with capacity.share() as share:
        share.take(completions=1, size=body)
        with share.budget.queued(share):
            return await MediaPool().run(["image"], partial(share.charge_decoding, build))


def test_working_memory_is_given_back_and_decoded_media_stay_charged_once():
    capacity = Capacity(Amount(10, 100))
    with capacity.share() as share:
        share.take(size=10)
        assert share.charge_decoding(partial(decode, 60, 10, lambda: capacity.held.size)) == 80
        assert capacity.held.size == 30
        with capacity.share() as other:
            other.take(size=70)
            share.take(size=20)  # for the two copies of the media, although the server is full
            assert capacity.held.size == 100
    assert capacity.held == Amount(0, 0)


def test_the_request_s_own_body_counts_towards_what_can_never_fit():
    capacity = Capacity(Amount(10, 100))
    with pytest.raises(ApiError, match="but the limit is") as caught:
        asyncio.run(request(capacity, partial(decode, 91)))
    assert caught.value.status == 413
    assert capacity.held == Amount(0, 0)


def test_a_client_that_leaves_is_charged_until_its_thread_ends():
    capacity = Capacity(Amount(10, 100))
    gate = threading.Event()

    async def leave():
        task = asyncio.create_task(request(capacity, partial(decode, 60, 10, gate.wait)))
        await asyncio.to_thread(eventually, lambda: capacity.held.size == 80, 20)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(leave())
    assert capacity.held == Amount(0, 80)
    gate.set()
    assert eventually(lambda: capacity.held == Amount(0, 0), 20)


def test_a_client_that_leaves_while_it_waits_is_never_decoded():
    capacity = Capacity(Amount(10, 100))
    waiting = threading.Event()
    decoded = []

    def build():
        waiting.set()
        decode(60, during=lambda: decoded.append(True))

    async def leave():
        task = asyncio.create_task(request(capacity, build))
        assert await asyncio.to_thread(waiting.wait, 20)
        task.cancel()
        await asyncio.wait([task])

    with capacity.share() as generating:
        generating.take(size=50)
        asyncio.run(leave())
        assert eventually(lambda: capacity.held.size == 50, 20)
    assert not decoded


def test_requests_wait_for_those_that_have_been_decoded():
    capacity = Capacity(Amount(100, 1000))

    async def run():
        build = partial(decode, 400, 200, lambda: capacity.held.size)
        return await asyncio.gather(*(request(capacity, build) for _ in range(20)))

    assert max(asyncio.run(run())) <= 1000
    assert eventually(lambda: capacity.held == Amount(0, 0), 20)


def test_a_request_gets_a_429_if_those_that_wait_with_it_leave_no_room():
    capacity = Capacity(Amount(10, 100))
    arrived = threading.Barrier(2, timeout=20)

    def build():
        arrived.wait()
        return decode(60, during=lambda: 200)

    async def run():
        return await asyncio.gather(
            *(request(capacity, build, body=30) for _ in range(2)), return_exceptions=True
        )

    assert sorted(getattr(outcome, "status", outcome) for outcome in asyncio.run(run())) == [
        200,
        429,
    ]
