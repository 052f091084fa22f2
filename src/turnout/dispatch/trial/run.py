"""Gets a verdict for every eligible kernel in a plan: from the store, or else by trying it."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from turnout.dispatch import disturbance
from turnout.dispatch.candidates import MAX_GRAPH_TOKENS, Candidates
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.choice import select_kernels
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.plan import Plan
from turnout.dispatch.trial import toolchain
from turnout.dispatch.trial.messages import Task, TaskDone, TaskFailed, TrialSetup
from turnout.dispatch.trial.pool import ChildStartError, TrialPool
from turnout.dispatch.trial.store import Store
from turnout.dispatch.verdict import Verdict
from turnout.platforms.platform import Platform
from turnout.progress import Progress

_VerdictKey = tuple[str, Any]  # a kernel's name and a spec

# Timing is given up once more benchmarks are disturbed than this, plus a part for each quiet one.
_MAX_DISTURBED = 3
_DISTURBED_PER_QUIET = 0.25

logger = logging.getLogger(__name__)


def try_plan(
    plan: Plan,
    load_catalog: Callable[[], Catalog],
    progress: Progress,
    free_memory: int | None = None,
    retry: bool = False,
) -> Plan:
    """Checks and benchmarks the plan's kernels, and returns the plan that their verdicts give.

    Each child imports and calls `load_catalog`. `free_memory` is the device's, in bytes, if it is
    known. `retry` ignores the stored verdicts.
    """
    pool = TrialPool(
        TrialSetup(plan.platform, load_catalog, disturbance.MAX_LOST_FRACTION), free_memory
    )
    trial = _Trial(plan, pool, progress, retry)
    try:
        trial.run()
    except ChildStartError as error:
        trial.internal_error = str(error)
    finally:
        pool.shrink(0)
        trial.save()

    if trial.internal_error:
        logger.warning(
            "the trial could not finish, so some kernels may be used untried: %s",
            trial.internal_error,
        )
    if trial.disturbed_tasks:
        logger.info(
            "%d timings were disturbed: priority decides those until a later start",
            len(trial.disturbed_tasks),
        )
    return replace(
        plan,
        verdicts=trial.verdicts,
        tried=not trial.internal_error and not trial.skipped_interpreted,
        disturbed=bool(trial.disturbed_tasks),
    )


class _Trial:
    """The state of one trial: the verdicts so far, and the tasks that would complete them."""

    def __init__(self, plan: Plan, pool: TrialPool, progress: Progress, retry: bool) -> None:
        self.verdicts: dict[_VerdictKey, Verdict] = {}
        self.internal_error: str | None = None  # a failure of the trial itself, not of a kernel
        self.skipped_interpreted = False
        self.disturbed_tasks: set[Task] = set()  # benchmarks that other work left without timings

        self._plan = plan
        self._pool = pool
        self._progress = progress
        self._store = Store(plan.platform)
        self._kernels: dict[_VerdictKey, Kernel] = {}
        self._unsaved: dict[_VerdictKey, Verdict] = {}
        self._num_quiet = 0
        self._num_disturbed = 0
        for candidates in plan.candidates:
            self._load_verdicts(candidates, retry)

    def run(self) -> None:
        """Runs the checks that have no stored result, and then the benchmarks."""
        checks = self._check_tasks()
        self._run_tasks(checks, "Checking kernels")
        self._fail_unchecked_kernels()

        # This raises an error if a forced kernel failed, which need not wait for the benchmarks.
        for candidates in self._plan.candidates:
            select_kernels(candidates, self.verdicts, self._plan.refused_layouts)

        benchmarks = self._benchmark_tasks()
        if benchmarks and not checks and _host_is_busy(self._plan.platform):
            self.disturbed_tasks.update(benchmarks)  # so no child has to start at all
        else:
            self._run_tasks(benchmarks, "Timing kernels")

    def save(self) -> None:
        """Stores the verdicts that have changed, apart from transient failures."""
        for (name, spec), verdict in self._unsaved.items():
            self._store.write(self._kernels[name, spec], spec, verdict)

    def _load_verdicts(self, candidates: Candidates, retry: bool) -> None:
        for kernel in candidates.eligible:
            if kernel.is_interpreted(self._plan.platform):  # it would take hours at a model's sizes
                self.skipped_interpreted = True
                continue
            key = (kernel.name, candidates.spec)
            stored = Verdict() if retry else self._store.read(kernel, candidates.spec)
            self._kernels[key] = kernel
            self.verdicts[key] = stored.up_to(max(candidates.max_tokens, kernel.tokens.start))

    # Making tasks

    def _check_tasks(self) -> list[Task]:
        """Returns the checks that have no stored result, in the order to run them.

        The specs are interleaved from their smallest token counts up, so that children that work
        side by side compile different code.
        """
        groups_by_spec = [self._check_groups(candidates) for candidates in self._plan.candidates]
        tasks: list[Task] = []
        for one_group_of_each_spec in itertools.zip_longest(*groups_by_spec, fillvalue=()):
            for group in one_group_of_each_spec:
                tasks.extend(group)
        if self._plan.platform.asynchronous:
            return order_for_gpu(tasks)
        return tasks

    def _check_groups(self, candidates: Candidates) -> list[list[Task]]:
        """Returns one spec's missing checks, grouped by token count in ascending order."""
        # If a graph must hold an op, it may hold its other specs too, as with prefill attention.
        op_is_captured = self._plan.platform.graphs and any(
            other.in_decode_graph for other in self._plan.candidates if other.op is candidates.op
        )
        groups: dict[int, list[Task]] = {}
        for kernel, verdict in self._unfailed_kernels(candidates).items():
            missing = candidates.counts_to_check(kernel) - verdict.errors.keys()
            compiling_counts = candidates.variant_counts(kernel) or {min(missing, default=0)}
            for tokens in missing:
                task = Task(
                    op=candidates.op.name,
                    spec=candidates.spec,
                    tokens=tokens,
                    providers=(kernel.provider,),
                    in_graph=op_is_captured and kernel.capturable and tokens <= MAX_GRAPH_TOKENS,
                    compiles=tokens in compiling_counts and not kernel.is_reference,
                )
                groups.setdefault(tokens, []).append(task)
        return [groups[tokens] for tokens in sorted(groups)]

    def _benchmark_tasks(self) -> list[Task]:
        """Returns a benchmark for each spec and token count at which some kernel has no timing.

        All of its rivals are timed again, because only timings taken together can be compared.
        """
        tasks = []
        for candidates in self._plan.candidates:
            kernels = self._unfailed_kernels(candidates)
            missing: set[int] = set()
            for kernel, verdict in kernels.items():
                missing |= candidates.counts_to_time(kernel) - verdict.timings.keys()
            for tokens in sorted(missing):
                providers = tuple(kernel.provider for kernel in kernels if tokens in kernel.tokens)
                task = Task(candidates.op.name, candidates.spec, tokens, providers, timed=True)
                tasks.append(task)
        return tasks

    def _unfailed_kernels(self, candidates: Candidates) -> dict[Kernel, Verdict]:
        """Returns the candidates that are in the trial and have not failed, with their verdicts."""
        kernels = {}
        for kernel in candidates.eligible:
            verdict = self.verdicts.get((kernel.name, candidates.spec))
            if verdict and not verdict.failure:
                kernels[kernel] = verdict
        return kernels

    # Running tasks

    def _run_tasks(self, tasks: list[Task], phase: str) -> None:
        if not tasks:
            return
        self._progress(phase, 0)
        start = time.perf_counter()
        queue = deque(tasks)
        in_parallel = not tasks[0].timed  # a benchmark needs the device to itself
        outcomes = self._pool.run(queue, self._without_failed_kernels, in_parallel)
        for num_done, (task, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, TaskDone):
                self._record_results(task, outcome)
                if task.timed:
                    self._handle_disturbance(task, outcome, queue)
            elif outcome.provider is None:
                self.internal_error = f"for {task.op} at {task.tokens} tokens, it {outcome.reason}"
            else:
                self._record_failure(task, outcome)
                queue.append(task)  # for the task's other kernels
            self._progress(phase, min(num_done / len(tasks), 1))
        self._progress(phase, 1)
        logger.info("%s took %.1f s", phase.lower(), time.perf_counter() - start)

    def _without_failed_kernels(self, task: Task) -> Task | None:
        """Returns the task without the kernels that failed while it was queued, if any are left."""
        providers = tuple(
            provider
            for provider in task.providers
            if not self.verdicts[_verdict_key(task, provider)].failure
        )
        return task._replace(providers=providers) if providers else None

    def _handle_disturbance(self, task: Task, done: TaskDone, queue: deque[Task]) -> None:
        """Queues a disturbed benchmark once more, or empties the queue if the load is steady."""
        was_quiet = bool(done.values)
        logger.info(
            "timing of %s at %d tokens: %s, lost %.2f (%s)",
            task.op,
            task.tokens,
            "quiet" if was_quiet else "disturbed",
            done.disturbance.lost,
            done.disturbance.evidence,
        )
        if was_quiet:
            self._num_quiet += 1
            self.disturbed_tasks.discard(task)
            return
        self._num_disturbed += 1
        if task not in self.disturbed_tasks:
            self.disturbed_tasks.add(task)
            queue.append(task)
        if self._num_disturbed > _MAX_DISTURBED + _DISTURBED_PER_QUIET * self._num_quiet:
            self.disturbed_tasks.update(queue)
            queue.clear()

    # Recording outcomes

    def _record_results(self, task: Task, done: TaskDone) -> None:
        for provider, value in done.values.items():
            key = _verdict_key(task, provider)
            verdict = self.verdicts[key]
            if verdict.failure:  # another child found one meanwhile
                continue
            if task.timed:
                verdict = replace(verdict, timings={**verdict.timings, task.tokens: value})
            else:
                verdict = replace(verdict, errors={**verdict.errors, task.tokens: value})
            self._set_verdict(key, verdict)

    def _record_failure(self, task: Task, failed: TaskFailed) -> None:
        """Fails the kernel for the task's spec.

        A kernel that hung also fails for every spec that it has no timings for yet, because each
        would cost another timeout.
        """
        kernel_name, spec = _verdict_key(task, failed.provider)
        specs = [spec]
        if failed.hung:
            for (name, other_spec), verdict in self.verdicts.items():
                if name == kernel_name and not verdict.timings:
                    specs.append(other_spec)

        cure = toolchain.cure(failed.reason)
        for failed_spec in specs:
            key = (kernel_name, failed_spec)
            if self.verdicts[key].failure:
                continue
            verdict = replace(
                self.verdicts[key],
                failure=failed.reason,
                cure=cure,
                transient=failed.transient,
                failed_at=task.tokens,
            )
            self._set_verdict(key, verdict)

    def _fail_unchecked_kernels(self) -> None:
        """Fails, for this start, each kernel that an internal error kept from any check.

        The kernels that were checked are safer.
        """
        failure = f"could not be checked ({self.internal_error})"
        for key, verdict in self.verdicts.items():
            if not verdict.errors and not verdict.failure:
                self._set_verdict(key, Verdict(failure, transient=True))

    def _set_verdict(self, key: _VerdictKey, verdict: Verdict) -> None:
        self.verdicts[key] = verdict
        if not verdict.transient:
            self._unsaved[key] = verdict


def order_for_gpu(checks: list[Task]) -> list[Task]:
    """Returns the checks in an order that keeps both the cores and the device busy.

    One check that compiles each kernel comes first, because the kernel's variants share code. The
    rest go spec by spec, so that some children compile while others take turns on the device.
    """
    first_by_kernel: dict[object, Task] = {}
    others_by_spec: dict[object, list[Task]] = {}
    for task in checks:
        others = others_by_spec.setdefault((task.op, task.spec), [])
        if task.compiles and task.kernel_key not in first_by_kernel:
            first_by_kernel[task.kernel_key] = task
        else:
            others.append(task)

    ordered = list(first_by_kernel.values())
    for others in others_by_spec.values():
        ordered += sorted(others, key=lambda task: not task.compiles)
    return ordered


def _verdict_key(task: Task, provider: str | None) -> _VerdictKey:
    return f"{task.op}.{provider}", task.spec


def _host_is_busy(platform: Platform) -> bool:
    """Returns whether timings on the host would be disturbed now."""
    if platform.asynchronous:
        return False
    num_threads = platform.processors if platform.kind == "cpu" else 1
    predicted = disturbance.predict_disturbance(num_threads)
    logger.info("before timing kernels: %s", predicted.evidence)
    return predicted.spoils_timing
