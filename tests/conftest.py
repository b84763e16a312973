import os

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # `scripts/check_gpu.sh` runs those that are meant for a GPU.


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    """No test reads or writes the checkout's store."""
    monkeypatch.setenv("AUTOTUNE_STORE", str(tmp_path / "store"))
