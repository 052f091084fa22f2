"""Which of a test's cases `make test` has time for. `make test-all` runs every one."""

import pytest


def exhaustive(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def sampled(values, *quick):
    """All the values, of which only these are for `make test`."""
    assert set(quick) <= set(values)
    return [value if value in quick else exhaustive(value) for value in values]
