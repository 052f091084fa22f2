import pytest

pytest.importorskip("openai")

from tests.support.engines import small_llm
from tests.support.scripted_model import TEMPLATE, write_scripted_model
from tests.support.servers import Server

# As vLLM's users write them: with dotted keys, underscores and a repeated flag.
FLAGS = """
    --tensor-parallel-size 1 --limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image=3
    --max-model-len 64 --max-model-len 8K
    --max-body-bytes 1M --max-request-pixels 4m --max-num-queued-reqs 300 --client-timeout 2
    --allowed-media-domains 127.0.0.1 --allowed-origins http://app.example
    --enable-tokenizer-info-endpoint --enable-prompt-tokens-details
"""


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="session")
def server(tiny, media_folder):
    """The server that most tests share. Its model's name ends in a slash, as a shell writes it."""
    flags = [*FLAGS.split(), "--allowed-local-media-path", media_folder]
    with Server(
        f"{tiny('qwen3_vl')}/", *flags, key="sesame", VLLM_LOG_STATS_INTERVAL="0.2"
    ) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def llm(tiny):
    """The same model, offline."""
    return small_llm(tiny("qwen3_vl"), enforce_eager=True)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A server whose model recites `scripted_model.SCRIPT`."""
    folder = tmp_path_factory.mktemp("scripted")
    write_scripted_model(folder)
    template = folder / "other.jinja"
    template.write_text(TEMPLATE)
    flags = ["--chat-template", template, "--served-model-name", "qwen", folder]
    with Server(folder, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def gpt_oss(tiny):
    flags = ["--tool-call-parser", "hermes", "--reasoning-parser", "openai_gptoss"]
    with Server(tiny("gpt_oss"), *flags, "--enable-per-request-metrics") as server:
        yield server
