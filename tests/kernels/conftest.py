import pytest

from stillhouse.kernels.head import passes_torch, vocabulary


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiny inputs then cross several chunks, row blocks and column blocks."""
    from stillhouse.kernels.head import passes_triton

    for device in ("cpu", "cuda"):
        monkeypatch.setitem(vocabulary.CHUNK_ROWS, device, 3)
    monkeypatch.setitem(passes_torch.BLOCK_ELEMENTS, "cpu", 100)
    monkeypatch.setattr(passes_triton, "SPARSE_BLOCK", 32)
    monkeypatch.setattr(passes_triton, "DENSE_BLOCK", 32)
