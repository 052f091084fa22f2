import gc
import importlib.util
import math
import os
import signal
from functools import partial

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # workers that each want every core are several times slower


def pytest_sessionstart():
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background jobs start with Ctrl-C ignored


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks PyTorch, transformers and every test again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    for name in [
        name for name in os.environ if name == "TURNOUT_KERNELS" or name.startswith("VLLM_")
    ]:
        monkeypatch.delenv(name)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def few_children(monkeypatch):
    """The run's other workers want the GPU and the cores too."""
    monkeypatch.setattr("turnout.dispatch.trial.pool._MAX_CHILDREN", 2)


@pytest.fixture(scope="session", autouse=True)
def timings_count_under_any_load():
    """The run's other workers disturb them. Tests of that put the limit back."""
    from turnout.dispatch import disturbance

    disturbance.MAX_LOST_FRACTION = math.inf


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """One for all of a run's workers, and never the user's."""
    run = tmp_path_factory.getbasetemp()
    os.environ["TURNOUT_CACHE_DIR"] = str(
        (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "cache"
    )


@pytest.fixture(scope="session", autouse=True)
def mended_interpreter():
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        from tests.support import interpreter

        interpreter.round_as_a_gpu_does()
        interpreter.compare_to_booleans()
        interpreter.patch_once_a_launch()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, written once. Tests must not change it."""
    from tests.support.tiny import make_tiny

    made = {}

    def folder(family, **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = make_tiny(family, tmp_path_factory.mktemp(family), **changes)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def real_vocab(pytestconfig):
    """The folder of a weightless "qwen3" or "gpt_oss" with its real tokenizer. Tests that use it are marked `pypi`."""
    from tests.support.real_vocab import real_vocab_model

    return partial(real_vocab_model, root=pytestconfig.cache.mkdir("real_vocab"))


@pytest.fixture
def turnout(capsys):
    """Runs the command in this process, for its status, output and errors."""

    from turnout.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return run
