"""Which of a test's cases `make test` has time for. `make test-all` runs every one."""

import pytest


def exhaustive(*values, **options):
    """Returns a case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def sampled(values, *quick):
    """Returns all the values as cases, of which `make test` runs only the `quick` ones."""
    assert set(quick) <= set(values)
    return [value if value in quick else exhaustive(value) for value in values]
