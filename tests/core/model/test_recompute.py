import gc
import itertools

import pytest
import torch

from stillhouse.core.config.schema import RECOMPUTE_PARTS
from stillhouse.core.utils.device import OffloadStream
from stillhouse.tools.benchmarks.measure import retained_bytes
from tests.support.models import build_model, gradients, make_pack
from tests.support.oracle import relative_error

LENGTHS = [20, 12]
TOKENS, LAYERS, HIDDEN, WIDE, HEADS, KV_HEADS, HEAD_DIM = 32, 4, 24, 37, 6, 3, 8


def forward(model):
    return model.forward(0, torch.arange(TOKENS, device=model.mesh.device), make_pack(LENGTHS, model.mesh.device))


def gradient_of(model):
    for weight in model.weights:
        weight.grad.zero_()
    forward(model).float().square().sum().backward()
    return gradients(model)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "mistral"])
def test_every_combination_leaves_the_gradients_bit_equal(zoo, family):
    model = build_model(zoo(family))
    expected = gradient_of(model)
    for index, chosen in enumerate(itertools.product([False, True], repeat=len(RECOMPUTE_PARTS))):
        model.recompute = list(itertools.compress(RECOMPUTE_PARTS, chosen))
        model.offload_stream = OffloadStream(torch.device("cpu")) if index % 3 == 0 else None
        assert torch.equal(gradient_of(model), expected), model.recompute


# The least that each flag must free, in values per token and layer.
FREED = {
    "norm": 2 * HIDDEN,
    "attn_up_proj": (HEADS + 2 * KV_HEADS) * HEAD_DIM,
    "attn": HEADS * HEAD_DIM,
    "attn_down_proj": HIDDEN,
    "mlp_act": WIDE,
    "mlp": 3 * WIDE,
}


def kept_by_forward(model):
    ids, pack = torch.arange(TOKENS), make_pack(LENGTHS)
    return retained_bytes(lambda: model.forward(0, ids, pack), torch.device("cpu"))


@pytest.mark.parametrize("part", FREED)
def test_each_flag_frees_the_bytes_that_it_names(zoo, part):
    folder = zoo("mistral", sliding_window=None)
    freed = kept_by_forward(build_model(folder)) - kept_by_forward(build_model(folder, recompute=[part]))
    assert freed >= FREED[part] * TOKENS * LAYERS * 4


@pytest.mark.parametrize("parts", [["layer"], list(FREED)])
def test_recomputing_everything_keeps_one_input_per_layer(zoo, parts):
    deep, shallow = (kept_by_forward(build_model(zoo(num_hidden_layers=n), recompute=parts)) for n in (4, 2))
    assert deep - shallow == 2 * TOKENS * HIDDEN * 4


@pytest.mark.parametrize("options", [{"recompute": list(FREED)}, {"recompute": ["layer"]}, {"offload": True}])
def test_backward_frees_everything_without_the_garbage_collector(zoo, monkeypatch, options):
    monkeypatch.setattr("stillhouse.core.utils.device.PINNED_BLOCK_BYTES", TOKENS * 4)  # each pass ends on a full block
    model = build_model(zoo("gemma2"), **options)
    gc.disable()
    try:
        forward(model).sum().backward()  # the host's blocks stay for the next pass
        assert retained_bytes(lambda: forward(model).sum().backward(), torch.device("cpu")) == 0
    finally:
        gc.enable()


class LateLink(OffloadStream):
    """Copies only when the copy is waited for, and poisons the target until then: the worst a stream may do."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.pending, self.history, self.on_device = {}, [], []

    def _copy(self, on_device, pieces, to_host):
        from torch.multiprocessing.reductions import StorageWeakRef

        self.history.append(("out" if to_host else "in", on_device.nbytes))
        self.on_device.append((StorageWeakRef(on_device.untyped_storage()), on_device.nbytes))
        # Only the host side is held here. If the device side is freed too early, the wait fails.
        key = len(self.history)
        self.pending[key] = to_host, self.on_device[-1][0], pieces
        for target in [piece.memory for piece in pieces] if to_host else [on_device]:
            target.fill_(255)
        return key

    def wait(self, event):
        if event in self.pending:
            to_host, reference, pieces = self.pending.pop(event)
            assert not reference.expired(), "freed while its copy was in flight"
            device = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_with_weak_ptr(reference.cdata))
            super()._copy(device, pieces, to_host)
            self.history.append(("wait", len(self.pending)))

    def device_bytes(self):
        return sum(size for reference, size in self.on_device if not reference.expired())


@pytest.mark.parametrize("recompute", [[], ["layer"], ["norm", "mlp_act", "attn"]])
def test_offloading_frees_the_device_and_waits_for_every_copy(zoo, monkeypatch, recompute):
    monkeypatch.setattr("stillhouse.core.utils.device.PINNED_BLOCK_BYTES", 4096)  # so that tensors span blocks
    model = build_model(zoo("qwen3"), recompute=recompute)
    expected, kept = gradient_of(model), kept_by_forward(model)
    link = model.offload_stream = LateLink()
    for weight in model.weights:
        weight.grad.zero_()

    hidden = forward(model)
    moved = sum(size for kind, size in link.history if kind == "out")
    assert link.device_bytes() == 0 and not link.pending
    assert 0 < kept - moved <= 6 * TOKENS * HIDDEN * 4  # the final norm's tensors and the rotary table stay

    seen = []
    for layer in model.chunks[0].layers:
        layer.mixer.out.weights[0].after_grad = lambda: seen.append((link.device_bytes(), len(link.pending)))
    hidden.square().sum().backward()
    assert torch.equal(gradients(model), expected) and not link.pending
    assert max(size for size, _ in seen) <= 2 * moved / LAYERS
    assert [waiting > 0 for _, waiting in seen] == [True, True, True, False]  # the layer below is on its way


def test_flags_reach_the_model_through_the_config(bench, monkeypatch):
    from stillhouse.core.model.memory import offload, recompute

    calls = []
    for owner, name in ((recompute._Region, "replay"), (offload.OffloadedStorage, "start_offload")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, f=original, name=name: (calls.append(name), f(self)))
    settings = {"model.recompute": ["norm", "mlp"], "model.activation_offloading": True, "model.freeze.vocab": True}
    bench.check_parity(settings, frozen="embed_tokens")
    assert set(calls) == {"replay", "start_offload"}


@pytest.mark.cuda
@pytest.mark.parametrize("recompute", [[], ["layer"], list(FREED)])
def test_offloading_on_the_gpu(zoo, recompute):
    folder = zoo("qwen3", hidden_size=256, intermediate_size=1024, head_dim=64)
    # FlashAttention's backward uses atomics, and ours does not.
    plain = build_model(folder, torch.bfloat16, "cuda", attention="triton")
    resident = build_model(folder, torch.bfloat16, "cuda", attention="triton", recompute=recompute)
    frugal = build_model(folder, torch.bfloat16, "cuda", attention="triton", recompute=recompute, offload=True)
    assert torch.equal(gradient_of(frugal), gradient_of(resident))
    # Recompute adds the residual in a kernel of its own, which rounds its gradient once more in each block.
    assert relative_error(gradient_of(frugal), gradient_of(plain)) < 2e-2
    kept = [retained_bytes(lambda model=model: forward(model), torch.device("cuda")) for model in (plain, frugal)]
    assert kept[1] < 0.1 * kept[0]
