pytest_plugins = ["tests.warm.plugin"]  # here, since the notebooks are tested too
