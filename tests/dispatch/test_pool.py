"""The order in which the trial's pool gives out tasks. Its children are made up, and each task takes them one turn."""

from collections import deque

from tests.support.described import H100
from turnout.dispatch.trial import pool
from turnout.dispatch.trial.messages import Done, Setup, Task


def test_a_kernel_s_later_checks_wait_for_those_that_compile_it_and_then_run_side_by_side(
    monkeypatch,
):
    children, turns = [], []

    class Child:
        task, ready, connection = None, False, None

        def __init__(self, setup):
            children.append(self)

        def give(self, task):
            self.task = task

        def poll(self, seconds, compiling):
            return Done({})

        def compiling(self):
            return 0

    monkeypatch.setattr(pool, "Child", Child)
    monkeypatch.setattr(pool, "max_children", lambda platform, free: 4)
    monkeypatch.setattr(
        pool, "wait", lambda *_: turns.append({each.task for each in children} - {None})
    )
    first, *later = (
        Task("norm", "narrow", tokens, ("triton",), compiles=tokens == 1) for tokens in (1, 5, 16)
    )
    others = (
        first._replace(tokens=64),
        later[0]._replace(spec="wide"),
        first._replace(providers=("numba",)),
    )
    tasks = [first, *later, *others]
    ended = list(
        pool.Pool(Setup(H100, None), free=1).run(deque(tasks), lambda task: task, together=True)
    )
    assert [each for each in turns if each] == [{first, *others}, set(later)]
    assert sorted(task for task, _ in ended) == sorted(tasks)
