import sys

pytest_plugins = ["tests.warm.plugin"]  # here, since the notebooks are tested too

# Each simulated rank imports its test's module anew. With no cache, pytest would rewrite it each time.
sys.dont_write_bytecode = False
