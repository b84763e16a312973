import pytest


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    """No test reads or writes the checkout's store."""
    monkeypatch.setenv("AUTOTUNE_STORE", str(tmp_path / "store"))
