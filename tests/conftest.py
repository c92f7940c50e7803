import os
from unittest import mock

import pytest
from hypothesis import settings

os.environ["LIGHTNING_HACKS_STRICT"] = "1"  # an exception inside a check fails the test
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    import torch  # after OMP_NUM_THREADS is set

    torch.manual_seed(0)
    with mock.patch.dict(os.environ):  # Lightning exports its seed and its ranks
        yield
