"""A slow mask delays only its own completion. These stand-in masks wait for the test."""

import threading
from collections import defaultdict
from functools import partial
from queue import SimpleQueue
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.engines import assert_drained, cramped, engine_of, small_llm
from turnout import SamplingParams
from turnout.engine import mask_threads, scheduler
from turnout.engine.mask_threads import SlowMaskPool
from turnout.prompts.prompt import Prompt
from turnout.structured_output import bitmask

MAX_STEPS = 20_000  # only keeps a broken test from hanging


class Masks:
    """Allows letters of the other parity than the last one. It blocks at some output lengths."""

    def __init__(self, vocab_size, blocks_at=()):
        self.ids = np.arange(vocab_size)
        self.blocks_at = blocks_at
        self.permits = threading.Semaphore(0)

    def __call__(self, output):
        if len(output) in self.blocks_at:
            assert self.permits.acquire(timeout=200)
        is_letter = (self.ids >= ord("a")) & (self.ids <= ord("h"))
        return bitmask.pack(is_letter & (self.ids % 2 != sum(output[-1:]) % 2))


class Driver:
    def __init__(self, llm):
        self.llm = llm
        self.engine = engine_of(llm)
        self.tokens = defaultdict(list)
        self.finished = []
        self.masks = []

    def add(self, name, blocks_at=(), constrained=True, prompt="One, two, three", **settings):
        masks = Masks(self.engine.validator.vocab_size, blocks_at)
        self.masks.append(masks)
        params = SamplingParams(**(dict(max_tokens=8, seed=len(name), ignore_eos=True) | settings))
        self.engine.add_request(
            name, Prompt(list(prompt.encode())), params, (lambda: masks) if constrained else None
        )
        return masks

    def step(self):
        events = self.engine.step()
        for event in events:
            self.tokens[event.request_id, event.index].extend(event.token_ids)
            if event.finish_reason:
                self.finished.append(event.request_id)
        return events

    def run_until(self, condition):
        for _ in range(MAX_STEPS):
            if condition():
                return
            self.step()
        pytest.fail("it never came true")

    def release(self):
        for masks in self.masks:
            masks.permits.release(1000)

    def drain(self):
        self.release()
        self.run_until(lambda: not self.engine.has_work)
        assert_drained(self.llm)


@pytest.fixture(scope="module")
def llms(tiny):
    """The cramped one has sliding windows, and must pre-empt."""
    return dict(
        roomy=small_llm(tiny("qwen3")), cramped=cramped(tiny("gpt_oss"), 44, max_model_len=40)
    )


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def drive(request, llms):
    drivers = []

    def new_driver(name="roomy"):
        driver = Driver(llms[name])
        driver.engine.reset()
        driver.engine.overlap = request.param
        drivers.append(driver)
        return driver

    yield new_driver
    for driver in drivers:
        driver.release()


def test_others_finish_while_many_masks_are_late(drive):
    driver = drive()
    driver.add("slow", blocks_at=[2], n=6)
    driver.add("quick")
    driver.add("free", constrained=False)
    driver.run_until(lambda: len(driver.finished) == 2)
    assert sorted(driver.finished) == ["free", "quick"]
    assert all(len(driver.tokens["slow", index]) <= 2 for index in range(6))
    driver.drain()
    assert driver.finished.count("slow") == 6


@pytest.mark.parametrize("cache", ["roomy", "cramped"])
@pytest.mark.parametrize("blocks_at", [[0], [3, 4], [11], range(12)])
def test_lateness_changes_no_token(drive, cache, blocks_at):
    penalised = dict(
        repetition_penalty=1.5, frequency_penalty=1, presence_penalty=0.5, max_tokens=12
    )
    results = []
    for blocks in ((), blocks_at):
        driver = drive(cache)
        masks = driver.add("late", blocks, n=2, prompt_logprobs=0, prompt="Four", **penalised)
        driver.add("quick", prompt="Hi", **penalised)
        driver.add("free", constrained=False, n=2, prompt="Four more", max_tokens=30)
        pauses = 0
        for _ in range(MAX_STEPS):
            if not driver.engine.has_work:
                break
            if not driver.step() and driver.engine.scheduler.paused:
                pauses += 1
                masks.permits.release()
        driver.drain()
        results.append(driver.tokens)
    assert pauses
    assert cache == "roomy" or driver.engine.scheduler.num_preemptions
    assert results[0] == results[1]


def test_a_step_with_only_late_masks_waits_a_little_and_returns(drive, monkeypatch):
    driver = drive()
    driver.add("slow", blocks_at=[0])
    driver.run_until(lambda: driver.engine.scheduler.paused)
    driver.step()
    finished = driver.engine._mask_threads._job_finished
    monkeypatch.setattr(finished, "wait", Mock(wraps=finished.wait))
    monkeypatch.setattr(driver.engine.runner, "execute_model", None)
    assert [driver.step() for _ in range(3)] == [[], [], []]
    assert [call.args for call in finished.wait.call_args_list] == [
        (mask_threads.MASK_TIMEOUT_SECONDS,)
    ] * 3
    assert driver.engine.has_work


@pytest.mark.parametrize("how", ["stop", "reset"])
def test_a_completion_can_end_while_its_mask_is_late(drive, how):
    driver = drive()
    driver.add("slow", blocks_at=[1])
    driver.run_until(lambda: driver.tokens["slow", 0] and driver.engine.scheduler.paused)
    if how == "stop":
        driver.engine.abort("slow", 0)
    else:
        driver.engine.reset()
    driver.run_until(lambda: not driver.engine.has_work)
    assert_drained(driver.llm)
    driver.add("next")
    driver.drain()
    assert (driver.finished, len(driver.tokens["slow", 0])) == (["next"], 1)


def test_late_completions_give_up_their_rows_after_a_while(drive, monkeypatch):
    monkeypatch.setattr(scheduler, "LONG_PAUSE_SECONDS", float("inf"))
    driver = drive()
    driver.add("slow", blocks_at=[1], n=10)
    driver.add("quick")
    driver.run_until(lambda: len(driver.engine.scheduler.paused) == 8)
    driver.step()
    assert len(driver.engine.scheduler.waiting) == 3
    monkeypatch.setattr(scheduler, "LONG_PAUSE_SECONDS", 0)
    driver.run_until(lambda: driver.finished == ["quick"])
    driver.drain()
    assert all(len(driver.tokens["slow", index]) == 8 for index in range(10))


def test_no_step_waits_for_a_completion_whose_masks_keep_being_slow(drive, monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(mask_threads, "time", Mock(thread_time=lambda: getattr(clock, "now", 0)))
    driver = drive()
    threads = []
    inner = Masks(driver.engine.validator.vocab_size)

    def mask(output):
        threads.append(threading.current_thread().name.rpartition("_")[0])
        clock.now = getattr(clock, "now", 0) + {0: 0.03, 1: 1.0}.get(len(output), 0)
        return inner(output)

    driver.engine.add_request("r", Prompt([1, 2]), SamplingParams(max_tokens=30), lambda: mask)
    driver.drain()
    assert threads[:4] == ["mask", "slow-mask", "slow-mask", "slow-mask"]
    assert len(threads) == 30
    assert "mask" in threads[4:]


def test_a_request_with_many_slow_completions_takes_one_turn_among_the_requests():
    pool = SlowMaskPool(num_threads=1)
    crowd, single = pool.queue_of("crowd"), pool.queue_of("single")
    all_queued = threading.Event()
    order = SimpleQueue()

    def job(name):
        assert all_queued.wait(60)
        order.put(name)
        return 0.01

    for name, queue in [("crowd", crowd)] * 5 + [("single", single)]:
        pool.submit(queue, partial(job, name))
    all_queued.set()
    assert [order.get(timeout=60) for _ in range(6)] == [
        "crowd",
        "single",
        "crowd",
        "crowd",
        "crowd",
        "crowd",
    ]


def test_a_very_slow_mask_holds_up_no_request_whose_masks_are_only_slow():
    pool = SlowMaskPool(num_threads=1)
    ambiguous, ordinary = pool.queue_of("ambiguous"), pool.queue_of("ordinary")
    begun, done = threading.Event(), threading.Event()
    pool.submit(ambiguous, lambda: 1.0)
    pool.submit(ambiguous, lambda: begun.set() or done.wait(60))
    assert begun.wait(60)
    pool.submit(ordinary, lambda: done.set() or 0.01)
    assert done.wait(30)


def test_allowed_token_ids_need_no_thread(drive, monkeypatch):
    driver = drive()
    monkeypatch.setattr(driver.engine._mask_threads, "_fast_pool", None)
    driver.add("r", constrained=False, allowed_token_ids=[5])
    driver.drain()
    assert driver.tokens["r", 0] == [5] * 8


def test_a_masks_exception_reaches_the_caller(drive):
    driver = drive()
    driver.engine.add_request(
        "r", Prompt([1]), SamplingParams(), lambda: Mock(side_effect=IndexError("broken"))
    )
    with pytest.raises(IndexError, match="broken"):
        driver.drain()
