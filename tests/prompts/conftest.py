import pytest

from tests.support.tiny import VOCAB, make_tiny
from turnout.config.files import ModelFiles
from turnout.config.model import read_model_config
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def vl_files(tmp_path_factory):
    return ModelFiles.find(str(make_tiny("qwen3_vl", tmp_path_factory.mktemp("qwen3_vl"))))


@pytest.fixture(scope="session")
def vl_tokenizer(vl_files):
    return Tokenizer(vl_files)


@pytest.fixture(scope="session")
def make_builder(vl_files, vl_tokenizer):
    vision = read_model_config(vl_files).vision
    defaults = dict(vocab_size=VOCAB, max_length=8192, vision=vision, max_images=None, allowed_local_media_path=None)
    return lambda tokenizer=vl_tokenizer, **changes: PromptBuilder(tokenizer, **defaults | changes)


@pytest.fixture(scope="session")
def builder(make_builder):
    return make_builder()


@pytest.fixture(scope="session")
def smollm2_files():
    return ModelFiles.find("HuggingFaceTB/SmolLM2-135M-Instruct")
