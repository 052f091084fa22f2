"""A request's decoding is charged to the server's memory, for as long as it is held."""

import asyncio
import threading
from functools import partial

import pytest

from tests.support.servers import eventually
from turnout.multimodal.memory import reserve_memory
from turnout.server.capacity import Capacity
from turnout.server.errors import ApiError
from turnout.server.media_pool import MediaPool


def decode(working, decoded=0, during=lambda: None):
    with reserve_memory(working, decoded):
        return during()


def in_use(capacity):
    return capacity.num_completions, capacity.num_bytes


async def request(capacity, build, body=10):
    with capacity.open_quota() as quota:
        quota.charge_completions(1)
        quota.charge_bytes(body)
        with quota.budget.queued(quota):
            return await MediaPool().run(["image"], partial(quota.charge_decoding, build))


def test_working_memory_is_given_back_and_decoded_media_stay_charged_once():
    capacity = Capacity(10, 100)
    with capacity.open_quota() as quota:
        quota.charge_bytes(10)
        assert quota.charge_decoding(partial(decode, 60, 10, lambda: capacity.num_bytes)) == 80
        assert capacity.num_bytes == 30
        with capacity.open_quota() as other:
            other.charge_bytes(70)
            quota.charge_bytes(20)  # for the two copies of the media, although the server is full
            assert capacity.num_bytes == 100
    assert in_use(capacity) == (0, 0)


def test_the_request_s_own_body_counts_towards_what_can_never_fit():
    capacity = Capacity(10, 100)
    with pytest.raises(ApiError, match="but the limit is") as caught:
        asyncio.run(request(capacity, partial(decode, 91)))
    assert caught.value.status == 413
    assert in_use(capacity) == (0, 0)


def test_a_client_that_leaves_is_charged_until_its_thread_ends():
    capacity = Capacity(10, 100)
    gate = threading.Event()

    async def leave():
        task = asyncio.create_task(request(capacity, partial(decode, 60, 10, gate.wait)))
        await asyncio.to_thread(eventually, lambda: capacity.num_bytes == 80, 20)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(leave())
    assert in_use(capacity) == (0, 80)
    gate.set()
    assert eventually(lambda: in_use(capacity) == (0, 0), 20)


def test_a_client_that_leaves_while_it_waits_is_never_decoded():
    capacity = Capacity(10, 100)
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

    with capacity.open_quota() as generating:
        generating.charge_bytes(50)
        asyncio.run(leave())
        assert eventually(lambda: capacity.num_bytes == 50, 20)
    assert not decoded


def test_requests_wait_for_those_that_have_been_decoded():
    capacity = Capacity(100, 1000)

    async def run():
        build = partial(decode, 400, 200, lambda: capacity.num_bytes)
        return await asyncio.gather(*(request(capacity, build) for _ in range(20)))

    assert max(asyncio.run(run())) <= 1000
    assert eventually(lambda: in_use(capacity) == (0, 0), 20)


def test_a_request_gets_a_429_if_those_that_wait_with_it_leave_no_room():
    capacity = Capacity(10, 100)
    arrived = threading.Barrier(2, timeout=20)

    def build():
        arrived.wait()
        return decode(60, during=lambda: 200)

    async def run():
        return await asyncio.gather(
            *(request(capacity, build, body=30) for _ in range(2)), return_exceptions=True
        )

    statuses = [getattr(outcome, "status", outcome) for outcome in asyncio.run(run())]
    assert sorted(statuses) == [200, 429]


def test_requests_together_hold_no_more_memory_than_the_limit():
    capacity = Capacity(max_completions=10, max_bytes=3 << 20)
    with capacity.open_quota() as first:
        first.charge_completions(1)
        first.charge_bytes(2 << 20)
        for num_bytes, status in ((2 << 20, 429), (4 << 20, 413)):
            with capacity.open_quota() as second, pytest.raises(ApiError, match="3 MiB") as error:
                second.charge_completions(1)
                second.charge_bytes(num_bytes)
            assert error.value.status == status
    assert in_use(capacity) == (0, 0)
