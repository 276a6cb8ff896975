import sys

import pytest

from mplearn.simulator import modules


@pytest.fixture(scope="module")
def shared_modules():
    """Ranks share the test modules, as if installed. Importing them anew is most of a small run."""
    ours = {name for name in sys.modules if name.partition(".")[0] == "tests"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modules, "_installed", modules._installed | ours)
        yield
