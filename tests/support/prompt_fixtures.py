import pytest

from tests.support.tiny import VOCAB, make_tiny
from turnout.checkpoint.files import ModelFiles
from turnout.config.allowed_media import allowed_media
from turnout.config.engine import EngineConfig
from turnout.models.hf_config import read_model_config
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def vl_files(tmp_path_factory):
    return ModelFiles.find(str(make_tiny("qwen3_vl", tmp_path_factory.mktemp("qwen3_vl"))))


@pytest.fixture(scope="session")
def vl_tokenizer(vl_files):
    return Tokenizer(vl_files)


@pytest.fixture(scope="session")
def make_builder(tiny, vl_tokenizer):
    """Returns a function that makes a prompt builder. Its `settings` are the engine's."""

    def make(tokenizer=None, family="qwen3_vl", max_length=8192, vocab_size=VOCAB, **settings):
        files = ModelFiles.find(str(tiny(family)))
        config = EngineConfig(model=files.name, **settings)
        return PromptBuilder(
            tokenizer or (vl_tokenizer if family == "qwen3_vl" else Tokenizer(files)),
            vocab_size=vocab_size,
            max_length=max_length,
            cache_length=max_length,
            media=allowed_media(config, read_model_config(files)),
            allowed_local_media_path=config.allowed_local_media_path,
        )

    return make


@pytest.fixture(scope="session")
def builder(make_builder):
    return make_builder()


@pytest.fixture(scope="session")
def smollm2_files():
    return ModelFiles.find("HuggingFaceTB/SmolLM2-135M-Instruct")
