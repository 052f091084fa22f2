"""Settings and fixtures for the whole suite."""

import gc
import importlib.util
import math
import os
import signal
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from tests.support import caches

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # workers that each want every core are several times slower


# Workers take whole files in this order, and then the rest, so that no long one is left for the
# end. While one worker compiles for a GPU, another fills Numba's cache for all of them.
SLOWEST_FIRST = (
    "tests/ops/test_compilation",
    "tests/ops/test_numba",
    "tests/dispatch/test_trial",
    "tests/distributed/",
    "tests/models/",
    "tests/cli/",
    "tests/vendors/",
    "tests/dispatch/",
    "tests/engine/",
    "tests/ops/",
    "tests/server/",
    "tests/bench/",
    "tests/integrations/",
)


def pytest_configure():
    gc.set_threshold(100_000)  # tests make many objects that are not garbage
    child_site = str(Path(__file__).parent / "support" / "child_site")
    sys.path.append(child_site)  # Turnout's own child processes get this process's import paths
    paths = filter(None, [os.environ.get("PYTHONPATH"), child_site])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their frozen objects as leaks


def pytest_sessionstart():
    # A shell's background jobs start with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking the imported modules again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def priority(item):
        for index, prefix in enumerate(SLOWEST_FIRST):
            if item.nodeid.startswith(prefix):
                return index
        return len(SLOWEST_FIRST)

    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=priority)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def freeze_new_imports():
    """Hides a large package from the garbage collector, once a file's tests have imported it."""
    num_modules = len(sys.modules)
    yield
    if len(sys.modules) > num_modules + 100:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """Hides the user's settings from the test, and seeds PyTorch."""
    for name in list(os.environ):
        if name == "TURNOUT_KERNELS" or name.startswith("VLLM_"):
            monkeypatch.delenv(name)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def few_children(monkeypatch):
    """Limits a trial's child processes, since the other workers want the GPU and the cores too."""
    monkeypatch.setattr("turnout.dispatch.trial.pool._MAX_CHILDREN", 2)


@pytest.fixture(scope="session", autouse=True)
def timings_count_under_any_load():
    """Accepts timings that the other workers disturb. Tests of disturbance put the limit back."""
    from turnout.dispatch import disturbance

    disturbance.MAX_LOST_FRACTION = math.inf


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that all the workers of this run share."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(run_folder, tmp_path_factory):
    """Gives each worker a cache folder that is not the user's, and that starts with no verdicts.

    Workers share only compiled code. A trial replaces stored timings, so with shared verdicts
    another worker could change a test's plan between two starts.
    """
    cache_dir = caches.with_compiled_kernels(tmp_path_factory.mktemp("cache"))
    triton_code = run_folder / "triton"
    triton_code.mkdir(exist_ok=True)
    (cache_dir / "triton").symlink_to(triton_code)
    os.environ["TURNOUT_CACHE_DIR"] = str(cache_dir)


@pytest.fixture
def compiled_on_demand(monkeypatch):
    """Spares an engine without CUDA graphs from compiling tiles that the test never reaches."""
    monkeypatch.setattr("turnout.dispatch.plan.Plan._warm_up", lambda *arguments: None)


@pytest.fixture(scope="session", autouse=True)
def patched_interpreter():
    """Corrects and speeds up Triton's interpreter, where the kernels run in it."""
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        from tests.support import interpreter

        interpreter.patch()


@pytest.fixture(scope="session")
def tiny(run_folder):
    """Returns the folder of a tiny checkpoint, written once a run. Tests must not change it."""
    from tests.support.tiny import make_tiny

    def checkpoint(family, **changes):
        folder = run_folder / f"{family}_{caches.short_hash(repr(changes))}"
        return caches.build_once(folder, partial(make_tiny, family, **changes))

    return checkpoint


@pytest.fixture(scope="session")
def quantized(tiny, tmp_path_factory):
    """Returns the `QuantizedCheckpoint` of a recipe, written once. Tests must not change it."""
    from tests.support.quantized.checkpoint import QuantizedCheckpoint

    @cache
    def checkpoint(recipe):
        source = tiny(recipe.family, **recipe.sizes)
        folder = tmp_path_factory.mktemp("quantized")
        return QuantizedCheckpoint(source, recipe.quantize(source), folder)

    return checkpoint


@pytest.fixture(scope="session")
def real_vocab():
    """Returns the folder of a weightless "qwen3", "gpt_oss" or "llama" with its real tokenizer.

    Tests that use it are marked `pypi`.
    """
    from tests.support.real_vocab import real_vocab_model

    return partial(real_vocab_model, root=caches.persistent_folder("real_vocab"))


@pytest.fixture
def turnout(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    from turnout.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run
