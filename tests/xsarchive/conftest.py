import pytest

from helpers.commands import write_inputs


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The current directory, which contains library.npz and slab.toml."""
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
