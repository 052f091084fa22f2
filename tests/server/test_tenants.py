"""One API key cannot learn from the caches what another has sent."""

import pytest

SECRET = "The combination of the safe is 31, 41 and 59. " * 2
BODIES = {
    "/v1/completions": dict(prompt=SECRET),
    "/v1/chat/completions": dict(messages=[dict(role="user", content=SECRET)]),
}


@pytest.mark.parametrize("path", BODIES)
def test_a_prefix_is_cached_for_one_key_and_one_salt(server, path):
    def cached_tokens(key, **salt):
        body = BODIES[path] | dict(max_tokens=1) | salt
        status, reply = server.ask(path, body, {"Authorization": f"Bearer {key}"})
        assert status == 200
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    first_key, second_key = server.keys
    cached_tokens(first_key)
    assert cached_tokens(second_key) == 0
    assert cached_tokens(first_key, cache_salt="team") == 0
    assert cached_tokens(second_key, cache_salt="team") == 0
    assert cached_tokens(first_key, cache_salt="team") >= 80
    assert cached_tokens(first_key) >= 80
