"""A batch job's life cycle: check the files, load the model, run the rows that are left."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import uvloop

from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import find_rank_info
from turnout.distributed.worker_process import run_worker_unless_driver
from turnout.output_files import OutputFile, model_files
from turnout.process.limits import allow_connections
from turnout.server.asgi_client import quiet_request_log
from turnout.server.batch.fingerprint import model_digest
from turnout.server.batch.input_file import InputFile, open_input
from turnout.server.batch.output_file import ResultFile, ResultStream, open_output
from turnout.server.batch.report import Report, print_status
from turnout.server.batch.results import Result
from turnout.server.batch.rows import ROUTES, Row
from turnout.server.batch.runner import BatchRunner
from turnout.server.errors import ApiError
from turnout.server.schema import parse_json
from turnout.server.settings import ServerConfig
from turnout.server.startup import Service, start_service
from turnout.validation import escape_controls, one_line, short_repr

EXIT_ROWS_FAILED = 3


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """A job's files, and how many of its rows run at once."""

    input_path: Path
    output_path: Path
    max_inflight: int
    temp_dir: str | None = None  # for the copy of the input
    other_inputs: tuple[Path, ...] = ()  # which the output must not replace either


def run_batch(engine_config: EngineConfig, config: ServerConfig, batch: BatchConfig) -> int:
    """Runs a job, or what is left of it, and returns the exit status."""
    run_worker_unless_driver(engine_config)
    inputs = [batch.input_path, *batch.other_inputs, *model_files(engine_config.model)]
    OutputFile(batch.output_path, inputs, append=True).check()
    with ExitStack() as stack:
        input_file = stack.enter_context(open_input(batch.input_path, batch.temp_dir))
        _check_some_row_can_run(input_file, config)
        digest = model_digest(engine_config, config)
        output = stack.enter_context(open_output(batch.output_path, digest))
        output.find_answers(input_file)
        if input_file.num_answered:
            counts = f"{input_file.num_answered:,} of {input_file.num_rows:,} rows"
            print_status(f"{output.path} already has the answers to {counts}")

        service = None
        # Ranks that torchrun has started wait for this one, even if it has nothing to do.
        ranks_wait = find_rank_info(engine_config.tensor_parallel_size).under_torchrun
        if ranks_wait or any(input_file.pending_rows()):
            allow_connections(batch.max_inflight)  # each row may be downloading its media
            # With the first run's seed, rows that repeat a prompt would repeat its samples too.
            seed = engine_config.seed + (input_file.num_answered << 32)
            service = stack.enter_context(start_service(replace(engine_config, seed=seed), config))
        # This comes last, so that a job that cannot start leaves the output as it was.
        output.prepare(input_file)
        return _Job(input_file, output, batch.max_inflight).run(service)


class _Job:
    """Gives a result to each row that has no answer yet."""

    def __init__(self, input_file: InputFile, output: ResultStream, max_inflight: int) -> None:
        self._input_file = input_file
        self._output = output
        self._max_inflight = max_inflight
        self._report = Report(input_file.num_rows, input_file.num_answered)

    def run(self, service: Service | None) -> int:
        """Returns the exit status. `service` may be None if no row is left to send."""
        with self._summary_at_end(), quiet_request_log():
            for line, problem in self._input_file.invalid_rows():
                self._record(Result.of_invalid_row(line, problem))
            stop_signal = uvloop.run(self._run_rows(service)) if service else None
            self._output.sync()
        if stop_signal:
            return 128 + stop_signal
        return EXIT_ROWS_FAILED if self._report.num_failed else 0

    async def _run_rows(self, service: Service) -> signal.Signals | None:
        """Runs the rows until all have results, or until a signal comes, which it returns."""
        await service.connect()
        rows = self._input_file.pending_rows()
        runner = BatchRunner(service.app, rows, self._record, self._max_inflight)
        running = asyncio.create_task(runner.run())
        may_draw = not self._output.is_terminal()
        progress = asyncio.create_task(self._report.show_progress(may_draw))
        signals: list[signal.Signals] = []

        def stop(number: signal.Signals) -> None:
            signals.append(number)
            running.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        service.engine.terminated.add_done_callback(lambda _: stop(signal.SIGTERM))
        await asyncio.wait([running])

        progress.cancel()
        service.engine.shutdown()
        if running.cancelled():
            return signals[0]
        running.result()  # which raises what stopped the job
        return None

    def _record(self, result: Result) -> None:
        self._output.write(result)
        self._report.record(result)

    @contextmanager
    def _summary_at_end(self) -> Iterator[None]:
        try:
            yield
        finally:
            print_status(self._report.summary())
            if self._report.num_left and isinstance(self._output, ResultFile):
                print_status("the same command resumes the job")


def _check_some_row_can_run(input_file: InputFile, config: ServerConfig) -> None:
    """Refuses an input whose every row would fail, as far as that is known without the model."""
    if not input_file.num_rows:
        raise ValueError(f"{input_file.name} has no rows")
    problems: list[tuple[int, str]] = []  # the first of each kind, with its line
    for line, row in input_file.pending_rows():
        problem = _find_problem(row, config)
        if problem is None:
            return
        problems = problems or [(line, problem)]
    first_invalid = next(input_file.invalid_rows(), None)
    if first_invalid:
        problems.append((first_invalid[0], str(first_invalid[1])))
    line, problem = min(problems)
    problem = escape_controls(one_line(problem))
    raise ValueError(f"no row of {input_file.name} can run; line {line}: {problem}")


def _find_problem(row: Row, config: ServerConfig) -> str | None:
    """Returns why a row's route would refuse its body at first sight, or None."""
    try:
        request = ROUTES[row.url].from_json(parse_json(bytearray(row.body)))
    except ApiError as error:
        return error.message
    if request.model and not config.serves(request.model):
        return (
            f"the row is for the model {short_repr(request.model)}; "
            f"--served-model-name can give {config.served_model_name[0]} that name"
        )
    return None
