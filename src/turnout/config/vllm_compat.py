"""vLLM's settings that have no effect here. Each is accepted at the values that ask for what Turnout does anyway."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from turnout.config.settings import Setting


def _accepted(*values: object, aliases: tuple[str, ...] = ()) -> Any:
    return field(default=None, metadata={"setting": Setting(aliases=aliases), "accepted": values})


@dataclass(frozen=True, kw_only=True)
class NoEffectSettings:
    pipeline_parallel_size: int | None = _accepted(1, aliases=("-pp",))
    data_parallel_size: int | None = _accepted(1, aliases=("-dp",))
    distributed_executor_backend: str | None = _accepted("mp", "uni")
    disable_custom_all_reduce: bool | None = _accepted(
        True, False
    )  # torch.distributed always does the all-reduce
    enable_expert_parallel: bool | None = _accepted(False)
    mm_encoder_tp_mode: str | None = _accepted("weights", "data")  # the results are the same
    mm_processor_cache_gb: float | None = _accepted(0)
    kv_cache_dtype: str | None = _accepted("auto")
    tokenizer: str | None = _accepted()  # only the model's own name
    tokenizer_mode: str | None = _accepted("auto")
    enable_chunked_prefill: bool | None = _accepted(True)
    runner: str | None = _accepted("auto", "generate")
    cpu_offload_gb: float | None = _accepted(0)
    hf_overrides: Mapping[str, Any] | None = _accepted({})
    trust_remote_code: bool | None = _accepted(True, False)  # a checkpoint's code is never run
    disable_log_stats: bool | None = _accepted(True, False)


def accepted_values(model: str) -> dict[str, tuple[object, ...]]:
    """Returns the values at which each of those settings is accepted for a model."""
    accepted = {
        name: declared.metadata["accepted"]
        for name, declared in NoEffectSettings.__dataclass_fields__.items()
    }
    name = model.rstrip("/")
    return accepted | {"tokenizer": (name, f"{name}/")}
