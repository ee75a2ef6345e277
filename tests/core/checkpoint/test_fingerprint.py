"""A model's fingerprint reads little, and depends on the values alone."""

import torch
from safetensors.torch import save_file

from stillhouse.core.checkpoint import fingerprint as sampling
from stillhouse.core.checkpoint.tensors import FilePiece, StoredTensor, list_tensors


def digest(path, matrix):
    save_file({"w": matrix}, path)
    return sampling.weights_digest(list_tensors(path))


def test_it_reads_a_bounded_sample_that_shows_fine_tuning_but_not_sharding(tmp_path, monkeypatch):
    matrix = torch.randn(1001, 600, generator=torch.Generator().manual_seed(0)).bfloat16()
    elements = []
    copy_to = FilePiece.copy_to
    monkeypatch.setattr(FilePiece, "copy_to", lambda p, to, at: (elements.append(to.numel()), copy_to(p, to, at)))
    whole = digest(tmp_path / "a.safetensors", matrix)
    assert sum(elements) <= sampling.TENSOR_ELEMENTS
    assert digest(tmp_path / "b.safetensors", matrix.float()) == whole
    tuned = matrix.float()
    tuned[500:] += 1e-5
    assert digest(tmp_path / "c.safetensors", tuned) != whole

    blocks = {(0, 0): matrix[:333], (333, 0): matrix[333:, :250], (333, 250): matrix[333:, 250:]}
    path = tmp_path / "pieces.safetensors"
    save_file({str(offset): block.clone().contiguous() for offset, block in blocks.items()}, path)
    pieces = tuple(FilePiece(path, str(offset), offset, tuple(block.shape)) for offset, block in blocks.items())
    assert sampling.weights_digest({"w": StoredTensor((1001, 600), torch.bfloat16, pieces)}) == whole
