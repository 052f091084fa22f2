"""Gets a verdict for every kernel that competes in a plan: from the store, or else by trying it."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from turnout.dispatch import disturbance
from turnout.dispatch.candidates import MAX_GRAPH_TOKENS, Candidates
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.plan import Plan
from turnout.dispatch.trial import toolchain
from turnout.dispatch.trial.messages import Done, Failed, Setup, Task
from turnout.dispatch.trial.pool import NoChild, Pool
from turnout.dispatch.trial.store import Store
from turnout.dispatch.verdict import Verdict
from turnout.platforms.platform import Platform

Progress = Callable[[str, float], None]  # a phase, and the share of it that is done
_Key = tuple[str, Any]  # a kernel's name, and a spec
# Timing is given up once more races are disturbed than this, plus a share of those that were not.
_MAX_DISTURBED = 3
_DISTURBED_SHARE = 0.25
logger = logging.getLogger(__name__)


def try_plan(
    plan: Plan,
    load_catalog: Callable[[], Catalog],
    progress: Progress,
    free: int | None = None,
    retry: bool = False,
) -> Plan:
    """The plan, decided by verdicts. `free` is the device's free memory, and `retry` ignores what is stored."""
    trial = _Trial(plan, retry)
    pool = Pool(Setup(plan.platform, load_catalog, disturbance.MAX_LOST_FRACTION), free)
    try:
        checks = trial.checks()
        trial.run(pool, checks, "Checking kernels", progress)
        trial.set_aside_unchecked()
        replace(
            plan, verdicts=trial.verdicts
        )  # a forced kernel's failure need not wait for the timing
        races = trial.races()
        if races and not checks and _host_is_busy(plan.platform):  # then no child need start
            trial.disturbed.update(races)
        else:
            trial.run(pool, races, "Timing kernels", progress)
    except NoChild as error:
        trial.obstacle = str(error)
    finally:
        pool.shrink(0)
        trial.save()
    if trial.obstacle:
        logger.warning(
            "the trial could not finish, so some kernels may be used untried: %s", trial.obstacle
        )
    interpreted = any(
        kernel.is_interpreted(plan.platform) for each in plan.contests for kernel in each.eligible
    )
    if trial.disturbed:
        logger.info(
            "%d races were disturbed: priority decides them until a later start",
            len(trial.disturbed),
        )
    tried = not trial.obstacle and not interpreted
    return replace(plan, verdicts=trial.verdicts, tried=tried, disturbed=bool(trial.disturbed))


def _host_is_busy(platform: Platform) -> bool:
    """Returns whether timings on the host would be disturbed now."""
    if platform.asynchronous:
        return False
    foreseen = disturbance.foreseen_disturbance(
        platform.processors if platform.kind == "cpu" else 1
    )
    logger.info("before timing kernels: %s", foreseen.evidence)
    return foreseen.spoils_timing


class _Trial:
    def __init__(self, plan: Plan, retry: bool) -> None:
        self.plan, self.store = plan, Store(plan.platform)
        self.obstacle: str | None = None  # to the trial itself
        self.kernels: dict[_Key, Kernel] = {}
        self.verdicts: dict[_Key, Verdict] = {}
        self.disturbed: set[Task] = set()  # races that other work has left without times
        self._unsaved: dict[_Key, Verdict] = {}
        self._quiet_races = 0
        self._disturbed_races = 0
        for contest in plan.contests:
            for kernel in contest.eligible:
                if not kernel.is_interpreted(
                    plan.platform
                ):  # which would take hours at a model's sizes
                    known = Verdict() if retry else self.store.read(kernel, contest.spec)
                    self.kernels[kernel.name, contest.spec] = kernel
                    self.verdicts[kernel.name, contest.spec] = known.up_to(
                        max(contest.most, kernel.tokens.start)
                    )

    def checks(self) -> list[Task]:
        """Every spec's smallest count first, so that children that work side by side compile different code.

        On a GPU compiling is most of the work, so all the checks that compile come before any other.
        """
        ranks = itertools.zip_longest(*map(self._checks_by_count, self.plan.contests), fillvalue=())
        tasks = [task for rank in ranks for tasks in rank for task in tasks]
        return (
            sorted(tasks, key=lambda task: not task.compiles)
            if self.plan.platform.asynchronous
            else tasks
        )

    def races(self) -> list[Task]:
        """If one rival lacks a time, all are timed again: only times that were taken together can be compared."""
        tasks = []
        for contest in self.plan.contests:
            alive = self._alive(contest)
            counts = {
                tokens
                for each, known in alive
                for tokens in contest.counts_to_time(each) - known.timings.keys()
            }
            for tokens in sorted(counts):
                providers = tuple(each.provider for each, _ in alive if tokens in each.tokens)
                tasks.append(Task(contest.op.name, contest.spec, tokens, providers, timed=True))
        return tasks

    def run(self, pool: Pool, tasks: list[Task], phase: str, progress: Progress) -> None:
        if not tasks:
            return
        progress(phase, 0)
        queue, start = deque(tasks), time.perf_counter()
        for done, (task, outcome) in enumerate(
            pool.run(queue, self._wanted, together=not tasks[0].timed), 1
        ):
            if isinstance(outcome, Done):
                self._record(task, outcome)
                if task.timed:
                    self._follow_race(task, outcome, queue)
            elif outcome.provider is None:
                self.obstacle = f"for {task.op} at {task.tokens} tokens, it {outcome.reason}"
            else:
                self._set_aside(task, outcome)
                queue.append(task)  # for its rivals
            progress(phase, min(done / len(tasks), 1))
        progress(phase, 1)
        logger.info("%s took %.1f s", phase.lower(), time.perf_counter() - start)

    def set_aside_unchecked(self) -> None:
        """Where the trial's own faults kept it from checking a kernel even once, those that it did check are safer."""
        for key, verdict in self.verdicts.items():
            if not verdict.errors and not verdict.failure:
                self.verdicts[key] = Verdict(
                    f"could not be checked ({self.obstacle})", transient=True
                )

    def save(self) -> None:
        for key, verdict in self._unsaved.items():
            self.store.write(self.kernels[key], key[1], verdict)

    def _checks_by_count(self, contest: Candidates) -> Iterator[Sequence[Task]]:
        missing = {
            each: contest.counts_to_check(each) - known.errors.keys()
            for each, known in self._alive(contest)
        }
        # Where a graph must hold an op, it may hold the op's other specs too, as it does the attention of prompts.
        captured = any(other.captured for other in self.plan.contests if other.op is contest.op)
        compiling = {
            each: contest.variant_counts(each) or {min(missing[each], default=0)}
            for each in missing
        }
        for tokens in sorted(set().union(*missing.values())):
            graph = self.plan.platform.graphs and captured and tokens <= MAX_GRAPH_TOKENS
            yield [
                Task(
                    contest.op.name,
                    contest.spec,
                    tokens,
                    (each.provider,),
                    in_graph=graph and each.capturable,
                    compiles=tokens in compiling[each],
                )
                for each in missing
                if tokens in missing[each]
            ]

    def _alive(self, contest: Candidates) -> list[tuple[Kernel, Verdict]]:
        known = (
            (kernel, self.verdicts.get((kernel.name, contest.spec))) for kernel in contest.eligible
        )
        return [(kernel, verdict) for kernel, verdict in known if verdict and not verdict.failure]

    def _wanted(self, task: Task) -> Task | None:
        left = tuple(each for each in task.providers if not self.verdicts[_key(task, each)].failure)
        return task._replace(providers=left) if left else None

    def _record(self, task: Task, done: Done) -> None:
        for provider, value in done.values.items():
            key = _key(task, provider)
            if not (
                known := self.verdicts[key]
            ).failure:  # which another child may have found meanwhile
                errors, timings = dict(known.errors), dict(known.timings)
                (timings if task.timed else errors)[task.tokens] = value
                self.verdicts[key] = self._unsaved[key] = Verdict(errors=errors, timings=timings)

    def _follow_race(self, task: Task, done: Done, queue: deque[Task]) -> None:
        """Queues a disturbed race once more, or empties the queue if the load is too steady for that."""
        lost, evidence = done.disturbance
        state = "quiet" if done.values else "disturbed"
        logger.info(
            "race of %s at %d tokens: %s, lost %.2f (%s)",
            task.op,
            task.tokens,
            state,
            lost,
            evidence,
        )
        if done.values:
            self._quiet_races += 1
            self.disturbed.discard(task)
            return
        self._disturbed_races += 1
        if task not in self.disturbed:
            self.disturbed.add(task)
            queue.append(task)
        if self._disturbed_races > _MAX_DISTURBED + _DISTURBED_SHARE * self._quiet_races:
            self.disturbed.update(queue)
            queue.clear()

    def _set_aside(self, task: Task, failed: Failed) -> None:
        """A kernel that hangs is out for every spec that it has yet to be timed on: each would cost another wait."""
        name, _ = own = _key(task, failed.provider)
        others = [
            key
            for key, known in self.verdicts.items()
            if failed.hung and key[0] == name and not known.timings
        ]
        failure = Verdict(
            failed.reason, toolchain.cure(failed.reason), failed.transient, task.tokens
        )
        for key in (each for each in (own, *others) if not self.verdicts[each].failure):
            self.verdicts[key] = replace(
                failure, errors=self.verdicts[key].errors, timings=self.verdicts[key].timings
            )
            if not failed.transient:
                self._unsaved[key] = self.verdicts[key]


def _key(task: Task, provider: str | None) -> _Key:
    return f"{task.op}.{provider}", task.spec
