import gc
import sys

import pytest

pytest_plugins = ["tests.warm.plugin"]  # here, since the notebooks are tested too

# Each simulated rank imports its test's module anew. With no cache, pytest would rewrite it each time.
sys.dont_write_bytecode = False

gc.disable()  # imports make little garbage, and searching for it is a quarter of their time


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    try:
        return (yield)
    finally:
        gc.freeze()  # or each full collection would walk all of torch, for half a second
        gc.enable()
