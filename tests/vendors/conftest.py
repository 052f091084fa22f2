import functools
import sys

import pytest

from tests.support.engines import small_llm
from tests.vendors.machine import LIBRARIES, Machine, distance, scores


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes a Machine from a preset's name, and afterwards forgets the stand-ins it imported."""

    def imported():
        return [name for name in sys.modules if name.partition(".")[0] in LIBRARIES]

    hidden = {name: sys.modules.pop(name) for name in imported()}
    yield functools.partial(Machine, monkeypatch, tmp_path)
    for name in imported():
        del sys.modules[name]
    sys.modules.update(hidden)


@pytest.fixture(scope="session")
def baseline():
    """Returns a model's float32 scores from the references, and their distance at a dtype."""

    @functools.cache
    def from_references(folder, dtype, pictures):
        return scores(small_llm(folder, device="cpu", kernels="reference", dtype=dtype), pictures)

    def of(folder, dtype="bfloat16", pictures=False):
        exact = from_references(folder, "float32", pictures)
        return exact, distance(from_references(folder, dtype, pictures), exact)

    return of


@pytest.fixture(scope="session")
def gpt_oss(tiny):
    return tiny("gpt_oss", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
