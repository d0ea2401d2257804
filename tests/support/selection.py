"""Refuses a test function that could run anywhere, but has only extended cases that can."""

import pytest


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    anywhere = [item for item in items if not any(map(item.get_closest_marker, ("gpu", "slow")))]
    by_default = {item.function for item in anywhere if not item.get_closest_marker("extended")}
    names_cases = any("[" in argument for argument in config.args)
    if not names_cases and (left_out := [item.nodeid for item in anywhere if item.function not in by_default]):
        raise pytest.UsageError(f"Each test needs a case that runs by default: {left_out}")
