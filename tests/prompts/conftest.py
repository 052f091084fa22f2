from tests.support.prompt_fixtures import *  # noqa: F403
