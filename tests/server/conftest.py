import pytest

pytest.importorskip("openai")

from tests.support.engines import small_llm
from tests.support.servers import Server


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="session")
def server(tiny, media_folder):
    """Started as vLLM's users start theirs: with a folder's slash, a dotted key and a repeated flag."""
    flags = "--tensor-parallel-size 1 --limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image=3 --max-model-len 64"
    flags += (
        " --max-model-len 8K --max-body-bytes 1M --max-request-pixels 4m --max-num-queued-reqs 300"
    )
    flags += (
        " --client-timeout 3 --allowed-media-domains 127.0.0.1 --allowed-origins http://app.example"
    )
    with Server(
        f"{tiny('qwen3_vl')}/",
        *flags.split(),
        "--allowed-local-media-path",
        media_folder,
        key="sesame",
    ) as it:
        yield it
        assert "Traceback" not in it.log


@pytest.fixture(scope="session")
def llm(tiny):
    """The same model, offline."""
    return small_llm(tiny("qwen3_vl"))
