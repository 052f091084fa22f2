"""Measures how far B's predictions of a text are from A's.

Both sides are given the text's own tokens, once by prefill and once by decode steps, because those
run different kernels and may round differently. A's logits for a few windows wait on the host until
B has computed its own, so memory does not grow with the text.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from turnout.bench.compare.contender import Contender, run_trials
from turnout.bench.compare.divergence import Divergence
from turnout.bench.compare.text import DEFAULT_WINDOW_LEN, QualityText
from turnout.config.engine import EngineConfig
from turnout.config.media import MEDIA_KINDS
from turnout.engine.core import EngineCore
from turnout.engine.startup.memory import MemoryPlan
from turnout.engine.startup.model_setup import GIB, ModelSetup
from turnout.engine.teacher_forcing import Predictions, predict_by_decode, predict_by_prefill
from turnout.outputs.events import NOT_FINITE
from turnout.platforms.host import host_memory
from turnout.progress import Progress

PHASES = {"prefill": predict_by_prefill, "decode": predict_by_decode}
_MAX_WINDOWS_AT_ONCE = 16
_MAX_KEPT_BYTES = 2 * GIB  # of A's logits, unless a single window's are more


class QualityComparison:
    """The part of `turnout bench compare` that runs both sides on a text."""

    def __init__(self, setups: Mapping[str, ModelSetup], text: QualityText) -> None:
        """Reads the text, and checks all that can be checked without weights."""
        self._setups = setups
        self._path = text.path
        max_len = _window_len(text.window_len, setups)
        self._windows = text.tokenize(setups["a"]).windows(max_len)
        self._window_len = max(map(len, self._windows))
        self._max_windows_at_once = min(self._windows_that_the_host_holds(), len(self._windows))

    def run(self, progress: Progress) -> dict[str, Any]:
        """Starts engines that are just large enough, and returns the report's `quality`."""
        configs = {side: self._engine_config(setup) for side, setup in self._setups.items()}
        engines = _Engines(configs)
        try:
            engines.run_trials(progress)
            return self._measure(engines, progress)
        finally:
            engines.stop()

    def _measure(self, engines: "_Engines", progress: Progress) -> dict[str, Any]:
        group_size = self._max_windows_at_once
        for side, contender in engines.contenders.items():
            memory = contender.llm_engine.memory
            group_size = min(group_size, _windows_in_a_step(side, memory, self._window_len))
        starts = range(0, len(self._windows), group_size)
        groups = [self._windows[start : start + group_size] for start in starts]

        num_tokens = sum(len(window) - 1 for window in self._windows)
        num_to_predict = num_tokens * len(PHASES) * len(self._setups)
        num_predicted = 0

        def count(num_rows: int) -> None:
            nonlocal num_predicted
            num_predicted += num_rows
            progress("Measuring quality", num_predicted / num_to_predict)

        count(0)
        setup_a = self._setups["a"]
        shape = (group_size, self._window_len, setup_a.model_config.vocab_size)
        logits_a = torch.empty(shape, dtype=setup_a.dtype, device="cpu")
        report: dict[str, Any] = {
            "text": str(self._path) if self._path else None,
            "tokens": num_tokens,
            "windows": len(self._windows),
            "window_len": self._window_len,
        }
        for phase in PHASES:
            report[phase] = _compare_phase(phase, engines, groups, logits_a, count)
        return report

    def _windows_that_the_host_holds(self) -> int:
        setup = self._setups["a"]
        window_bytes = self._window_len * setup.model_config.vocab_size * setup.dtype.itemsize
        usable_bytes = host_memory().available // 2
        if window_bytes > usable_bytes:
            raise ValueError(
                f"the logits of a window of {self._window_len:,} tokens take "
                f"{window_bytes / GIB:.1f} GiB, more than half of the host's free memory; "
                "lower --text-window, or pass --no-quality"
            )
        count = min(_MAX_KEPT_BYTES, usable_bytes // 2) // window_bytes
        return min(max(count, 1), _MAX_WINDOWS_AT_ONCE)

    def _engine_config(self, setup: ModelSetup) -> EngineConfig:
        config = setup.config
        # The scheduler wants a spare block for each sequence.
        fitted_len = min(self._window_len + config.block_size, setup.model_config.max_length)
        return replace(
            config,
            max_model_len=config.max_model_len or fitted_len,
            max_num_seqs=config.max_num_seqs or self._max_windows_at_once,
            limit_mm_per_prompt=dict.fromkeys(MEDIA_KINDS, 0),
            mm_processor_kwargs={},
        )


class _Engines:
    """Both sides' engines. If they do not fit in memory together, starting one stops the other."""

    def __init__(self, configs: Mapping[str, EngineConfig]) -> None:
        self.contenders = {side: Contender(config) for side, config in configs.items()}
        self._cores: dict[str, EngineCore] = {}
        self._fit_together = False

    def run_trials(self, progress: Progress) -> None:
        self._fit_together = run_trials(self.contenders.values(), progress)

    def predict(self, side: str, phase: str, windows: list[list[int]]) -> Iterator[Predictions]:
        """Yields one side's logits for the windows."""
        if side not in self._cores:
            if not self._fit_together:
                self._stop_sides(list(self._cores))
            self._cores[side] = self.contenders[side].start()
        for predictions in PHASES[phase](self._cores[side], windows):
            if not predictions.logits.isfinite().all():
                raise RuntimeError(f"with --{side}, {NOT_FINITE}")
            yield predictions

    def stop(self) -> None:
        self._stop_sides(list(self.contenders))

    def _stop_sides(self, sides: list[str]) -> None:
        self._cores.clear()
        for side in sides:
            self.contenders[side].stop()


def _compare_phase(
    phase: str,
    engines: _Engines,
    groups: list[list[list[int]]],
    logits_a: torch.Tensor,
    count: Callable[[int], None],
) -> dict[str, Any]:
    """Returns the report's entry for prefill or for decode. `logits_a` has room for one group."""
    divergence = Divergence()
    step_sizes: dict[str, set[int]] = {"a": set(), "b": set()}
    for windows in groups:
        for side, sizes in step_sizes.items():
            for logits, sequences, positions, step_tokens in engines.predict(side, phase, windows):
                if side == "a":
                    logits_a[sequences, positions] = logits.cpu()
                else:
                    places = zip(sequences, positions, strict=True)
                    token_ids = [windows[sequence][position] for sequence, position in places]
                    divergence.add(
                        logits_a[sequences, positions].to(logits.device), logits, token_ids
                    )
                sizes.add(step_tokens)
                count(len(logits))
    ranges = {side: {"min": min(sizes), "max": max(sizes)} for side, sizes in step_sizes.items()}
    return {**divergence.summary(), "step_tokens": ranges}


def _window_len(requested: int | None, setups: Mapping[str, ModelSetup]) -> int:
    """Returns the longest window, which both sides' contexts must hold."""
    max_model_len = min(
        setup.config.max_model_len or setup.model_config.max_length for setup in setups.values()
    )
    if requested and requested > max_model_len:
        raise ValueError(f"--text-window is {requested}, but max_model_len is {max_model_len}")
    return requested or min(DEFAULT_WINDOW_LEN, max_model_len)


def _windows_in_a_step(side: str, memory: MemoryPlan, window_len: int) -> int:
    """Returns how many windows an engine decodes together, without preempting any."""
    if window_len > memory.cache_length:
        raise ValueError(
            f"with --{side}, the KV cache holds {memory.cache_length:,} tokens, but the text's "
            f"windows have {window_len:,}; lower --text-window"
        )
    spec = memory.kv_cache_spec
    in_cache = (memory.num_blocks - 1) // spec.peak_blocks(window_len)
    return min(in_cache, memory.max_num_seqs, spec.max_num_batched_tokens)
