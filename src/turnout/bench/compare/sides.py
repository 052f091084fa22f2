"""The two sides of a comparison, and the check that they can be compared."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import find_rank_info
from turnout.engine.startup.model_setup import ModelSetup, make_setup
from turnout.prompts.tokenizer import Tokenizer


class Side(NamedTuple):
    """One setting of the engine."""

    label: str  # as the user wrote it
    settings: Mapping[str, Any]  # the arguments of `LLM` that are this side's own
    config: EngineConfig


def make_setups(sides: Mapping[str, Side]) -> dict[str, ModelSetup]:
    """Returns each side's setup, or raises ValueError if the two cannot be compared."""
    setups = {}
    for name, side in sides.items():
        if find_rank_info(side.config.tensor_parallel_size).under_torchrun:
            raise ValueError(
                "bench compare starts its own ranks again and again, so it cannot run under "
                "torchrun; on several machines, serve each setting and use bench serve"
            )
        try:
            setups[name] = make_setup(side.config)
        except ValueError as error:
            if not side.settings:  # the cause is in the flags for both sides
                raise
            raise ValueError(f"with --{name}, {error}") from error
    _check_same_vocabulary(setups["a"], setups["b"])
    return setups


def _check_same_vocabulary(a: ModelSetup, b: ModelSetup) -> None:
    """Raises ValueError unless every token id means the same to both models.

    An id that only one tokenizer names is allowed, as some checkpoints add a token for padding.
    """
    if a.files.folder == b.files.folder:
        return
    problem = f"{a.config.model} and {b.config.model} have different vocabularies"
    size_a = a.model_config.vocab_size
    size_b = b.model_config.vocab_size
    if size_a != size_b:
        raise ValueError(f"{problem}: A has {size_a:,} tokens, and B has {size_b:,}")

    tokens_a = _tokens_by_id(a)
    tokens_b = _tokens_by_id(b)
    for token_id in sorted(tokens_a.keys() & tokens_b.keys()):
        if tokens_a[token_id] != tokens_b[token_id]:
            raise ValueError(
                f"{problem}: the id {token_id} is {tokens_a[token_id]!r} for A, "
                f"and {tokens_b[token_id]!r} for B"
            )


def _tokens_by_id(setup: ModelSetup) -> dict[int, str]:
    return {token_id: token for token, token_id in Tokenizer(setup.files).get_vocab().items()}
