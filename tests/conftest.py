import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of public data sets beside the checkout. In CI, a skip would hide that it is gone."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        if "CI" in os.environ:
            pytest.fail(f"The test data is not at {folder}.")
        pytest.skip(f"The test data is not at {folder}.")
    return folder
