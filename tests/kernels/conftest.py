import math

import pytest

from stillhouse.kernels.head import passes_torch, vocabulary


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiny inputs then cross several chunks, row blocks and column blocks."""
    from stillhouse.kernels.head import passes_triton

    for device in ("cpu", "cuda"):
        monkeypatch.setitem(vocabulary.CHUNK_ROWS, device, 3)
    monkeypatch.setitem(passes_torch.BLOCK_ELEMENTS, "cpu", 100)
    for table in ("SPARSE_LAUNCH", "DENSE_LAUNCH"):
        monkeypatch.setattr(passes_triton, table, {math.inf: {"BLOCK": 32, "num_warps": 1}})
