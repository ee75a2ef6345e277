"""The kernels of Gated DeltaNet, against formulas in float64 that take a token or a document at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.deltanet import ops
from stillhouse.kernels.deltanet.rule_torch import RuleInputs
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.layer.norm_torch import NormSettings
from tests.kernels.layer.test_layer import compare, outputs_and_grads
from tests.support.heads import BACKENDS
from tests.support.precision import relative_error

DTYPES = [torch.float32, torch.float16]


def documents_of(lengths, device):
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
    return Documents(lengths, positions, torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device))


def convolved(x, weight, lengths, silu=True):
    features, taps = weight.shape
    by_document = [
        F.conv1d(F.pad(part.T, (taps - 1, 0)), weight[:, None], groups=features).T for part in x.split(lengths)
    ]
    return F.silu(torch.cat(by_document)) if silu else torch.cat(by_document)


def recurrence(q, k, v, log_decay, beta_logit, lengths):
    """The outputs, and each document's last state."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    tokens = zip(q / q.shape[2] ** 0.5, k, v, log_decay.exp(), beta_logit.sigmoid(), strict=True)
    outs, last_states = [], []
    for length in lengths:
        state = v.new_zeros(*v.shape[1:], k.shape[2])
        for _, (query, key, value, decay, beta) in zip(range(length), tokens, strict=False):
            state = state * decay[:, None, None]
            correction = beta[:, None] * (value - (state * key[:, None]).sum(2))
            state = state + correction[:, :, None] * key[:, None]
            outs.append((state * query[:, None]).sum(2))
        last_states.append(state)
    return torch.stack(outs), torch.stack(last_states)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "taps", "lengths"), [(torch.float32, 4, [1, 2, 7, 3]), (torch.float16, 3, [9, 2])])
@pytest.mark.parametrize("silu", [True, False])
def test_the_convolution_restarts_with_each_document(backend, dtype, taps, lengths, silu, monkeypatch):
    name, device = backend
    if name == "triton":  # so that documents cross from one program to the next
        monkeypatch.setitem(select_twin("deltanet.conv", name, torch.device(device)).BACKWARD_LAUNCH, "ROWS", 8)
    widths = [5, 130, 3] if dtype == torch.float16 else [8, 2, 3]
    features = sum(widths[:2])

    def ours(x, weight):
        return ops.split_and_convolve(x, weight, widths, documents_of(lengths, device), name, silu)

    def formula(x, weight):
        return *convolved(x[:, :features], weight, lengths, silu).split(widths[:2], 1), x[:, features:]

    compare(ours, formula, [(sum(lengths), sum(widths)), (features, taps)], device, dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gated_norm(backend, dtype):
    name, device = backend

    def ours(x, wider, weight):
        return [ops.gated_norm(x, wider[:, 4:], weight, NormSettings(1e-3, 0.0), name)]

    def formula(x, wider, weight):
        return [F.rms_norm(x, weight.shape, weight, eps=1e-3).flatten(1) * F.silu(wider[:, 4:])]

    compare(ours, formula, [(45, 3, 20), (45, 64), (20,)], device, dtype)


def rule_inputs(tokens, key_heads, heads, key_size, value_size, dtype, device):
    """The first head hardly forgets, and the last forgets almost all at each token. Keys are alike, as after a SiLU."""
    torch.manual_seed(0)
    q, k = (torch.randn(2, tokens, key_heads, key_size) + 0.7) * torch.rand(2, tokens, key_heads, 1).add(0.05)
    log_decay = -torch.rand(tokens, heads) * torch.logspace(-2, 1.3, heads)
    qkv = [x.to(device, dtype) for x in (q, k, torch.randn(tokens, heads, value_size))]
    return [*qkv, log_decay.to(device), 2 * torch.randn(tokens, heads).to(device)]


def check_rule(name, inputs, lengths):
    """Each head of each result is held to a few roundings, so that none hides behind a larger one."""
    dtype = inputs[0].dtype
    documents = documents_of(lengths, inputs[0].device)
    bound = 2e-4 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    doubles = [x.double() for x in inputs]
    exact = outputs_and_grads(lambda *x: recurrence(*x, lengths)[:1], doubles, trained=5)
    found = outputs_and_grads(lambda *x: [ops.delta_rule(RuleInputs(*x), documents, name)], inputs, trained=5)
    found["prefill"], found["states"] = ops.delta_rule_with_states(RuleInputs(*inputs), documents, name)
    exact["prefill"], exact["states"] = recurrence(*doubles, lengths)
    for key, values in exact.items():
        errors = [relative_error(*pair) for pair in zip(found[key].unbind(1), values.unbind(1), strict=True)]
        assert max(errors) < bound, (key, errors)
    return found


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "sizes", "lengths"),
    [
        (torch.float32, (1, 2, 12, 36), [3, 1, 190, 10]),  # documents start and end inside chunks
        (torch.float16, (2, 2, 32, 16), [64, 128]),  # and on their edges
    ],
)
def test_the_delta_rule_restarts_with_each_document(backend, dtype, sizes, lengths):
    name, device = backend
    check_rule(name, rule_inputs(sum(lengths), *sizes, dtype, device), lengths)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, 16), (torch.float16, 32)])
def test_the_delta_rule_at_published_sizes_repeats_bit_for_bit(dtype, heads):
    lengths = [200, 1, 55, 70]
    inputs = rule_inputs(sum(lengths), 16, heads, 128, 128, dtype, "cuda")
    first, second = (check_rule("triton", inputs, lengths) for _ in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_decode_steps_update_their_own_slots_whatever_those_held(backend, dtype):
    name, device = backend
    twin = select_twin("deltanet.decode", name, torch.device(device))
    steps, slots, widths = 5, torch.tensor([3, 1], device=device), [12, 12, 2 * 36, 2, 2]
    torch.manual_seed(0)
    projected = torch.randn(len(slots), steps, sum(widths), device=device).to(dtype)
    weight, log_rate, step_bias = (torch.randn(shape, device=device).to(dtype) for shape in ((96, 4), 2, 2))
    conv_state = torch.full((4, 3, 96), torch.nan, dtype=dtype, device=device)
    state = torch.full((4, 2, 36, 12), torch.nan, device=device)
    outs = []
    for position in range(steps):
        positions = torch.full_like(slots, position)
        qkv, beta_logit, step = projected[:, position].split([96, 2, 2], 1)
        qkv = twin.conv_step(conv_state, slots, positions, qkv, weight)
        outs.append(twin.rule_step(state, slots, positions, qkv, beta_logit, step, log_rate, step_bias))

    lengths = [steps] * len(slots)
    qkv, beta_logit, step = projected.flatten(0, 1).double().split([96, 2, 2], 1)
    q, k, v = convolved(qkv, weight.double(), lengths).split(widths[:3], 1)
    log_decay = -log_rate.double().exp() * F.softplus(step + step_bias)
    exact, last_states = recurrence(q[:, None], k[:, None], v.unflatten(1, (2, 36)), log_decay, beta_logit, lengths)
    bound = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    assert relative_error(torch.stack(outs, 1).flatten(0, 1), exact) < bound
    assert relative_error(state[slots], last_states) < bound
    assert state[::2].isnan().all() and conv_state[::2].isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_decode_steps_of_a_convolution_without_activation(backend):
    name, device = backend
    twin = select_twin("deltanet.decode", name, torch.device(device))
    torch.manual_seed(0)
    x, weight = torch.randn(5, 7, device=device), torch.randn(7, 3, device=device)
    state, slots = torch.full((2, 2, 7), torch.nan, device=device), torch.tensor([1], device=device)
    steps = [
        twin.conv_step(state, slots, slots * position, x[position][None], weight, silu=False) for position in range(5)
    ]
    assert relative_error(torch.cat(steps), convolved(x.double(), weight.double(), [5], silu=False)) < 1e-6
