"""Our own attention over a pack, in Triton and in PyTorch, against the formula in float64."""

import math
import random

import pytest
import torch

from stillhouse.core.model.attention.paths import PATHS
from stillhouse.kernels import matmul
from stillhouse.kernels.attention import flash_torch, tiles
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.tools.benchmarks.measure import peak_bytes
from tests.support.attention import check_path
from tests.support.models import assert_same_logits, make_pack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # where Triton runs. The CPU interprets it
# The heads, their widths, the window, the soft cap and the sinks of published models.
PUBLISHED = {
    "qwen3": ((16, 8), (128, 128), None, None, False),
    "gemma2": ((8, 4), (256, 256), 300, 50.0, False),
    "gemma2-27b": ((4, 2), (128, 128), None, 50.0, False),
    "qwen3.5": ((8, 2), (256, 256), None, None, False),
    "gemma4": ((8, 1), (512, 512), None, None, False),
    "gpt-oss": ((16, 2), (64, 64), 128, None, True),
    "deepseek": ((4, 4), (192, 128), None, None, False),
    "phi3": ((4, 4), (96, 96), 700, None, False),
}


def drawn_case(seed, longest):
    """Documents and windows end both on the edges of blocks and between them."""
    draw = random.Random(seed)
    causal = draw.random() < 0.8
    case = {
        "lengths": [draw.choice([1, 2, 16, 32, draw.randint(3, longest)]) for _ in range(3)] + [longest - seed % 4],
        "causal": causal,
        "window": draw.choice([None, 2, 5, 16, 17, 40, 2**40]) if causal else None,
        "cap": draw.choice([None, 2.0, 50.0]),
        "sinks": draw.random() < 0.4,
        "heads": draw.choice([(1, 1), (2, 2), (3, 1), (4, 2)]),
        "dims": draw.choice([(16, 16), (8, 8), (24, 16), (8, 40)]),
    }
    if causal and draw.random() < 0.6:
        case["queries"] = [draw.randint(1, length) for length in case["lengths"]]
    return case


@pytest.mark.parametrize("seed", range(12))
def test_the_triton_kernels_on_drawn_packs(monkeypatch, seed):
    tma = seed % 2 == 1 and (DEVICE == "cpu" or tiles.is_hopper(torch.device(DEVICE)))
    small = tiles.Tiles(block=16 if seed % 4 == 1 else 32, step=32 if tma else 16, warps=4, stages=1, tma=tma)
    launches = 4 if seed % 3 == 0 else 3  # with four, k and v have one each
    monkeypatch.setattr(tiles, "FP32", {math.inf: tiles.KernelTiles(*[small] * launches)})
    check_path("triton", device=DEVICE, **drawn_case(seed, longest=76))


def test_the_triton_kernels_in_16_bits_with_hoppers_tiles(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(tiles, "is_hopper", lambda device: True)
    check_path("triton", 70, 2.0, DEVICE, torch.float16, sinks=True, heads=(2, 1))
    check_path("triton", None, None, DEVICE, torch.float16, lengths=[3, 50], heads=(2, 1), dims=(512, 512))
    check_path("triton", None, None, DEVICE, torch.float16, lengths=[3, 50], heads=(2, 1), dims=(12, 12))


@pytest.mark.cuda
@pytest.mark.parametrize("family", PUBLISHED)
def test_the_triton_kernels_at_published_widths_repeat_bit_for_bit(family):
    heads, dims, window, cap, sinks = PUBLISHED[family]
    case = {"lengths": [901, 1, 130, 514], "sinks": sinks, "heads": heads, "dims": dims}
    first, second = (check_path("triton", window, cap, "cuda", torch.bfloat16, **case) for _ in range(2))
    assert all(map(torch.equal, first, second))
    check_path("triton", window, cap, "cuda", torch.bfloat16, queries=[333, 1, 130, 2], **case)


@pytest.mark.parametrize("onednn", [False, True])
def test_the_twin_on_drawn_packs(monkeypatch, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", onednn)
    monkeypatch.setattr(flash_torch, "ONEDNN_MIN_PRODUCTS", 0)
    monkeypatch.setattr(flash_torch, "BLOCK", 16)
    monkeypatch.setattr(flash_torch, "LONG_KEYS", 135)
    for seed in range(40):
        check_path("blocked", **drawn_case(seed, longest=136))
    check_path("blocked", 5, 2.0, dtype=torch.bfloat16, lengths=[20, 1, 9], sinks=True)


@pytest.mark.parametrize(
    ("path", "device"), [("blocked", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.cuda)]
)
def test_memory_grows_linearly_with_a_documents_length(path, device):
    def peak(length):
        leaves = [torch.randn(length, 2, 16, device=device, requires_grad=True) for _ in range(3)]
        pack = make_pack([length], device)
        scores = ScoreSettings(0.25, softcap=50.0)
        return peak_bytes(lambda: PATHS[path](*leaves, pack, scores).sum().backward(), torch.device(device))

    assert peak(2048) < 2.2 * peak(1024)


@pytest.mark.skipif(DEVICE == "cuda", reason="Triton is not interpreted")
@pytest.mark.parametrize("family", ["gemma2", "gemma4_text"])
def test_gemma_through_the_triton_kernels(zoo, family):
    assert_same_logits(zoo(family), attention="triton")
