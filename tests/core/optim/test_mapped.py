"""Muon and the user's optimizers, against transformers and torch.optim in one process."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stillhouse.core.api import Engine, Model, UserError, load_config, open_mesh, train
from stillhouse.core.optim import loss_scaler
from stillhouse.core.optim.muon import Muon
from stillhouse.parallel.boxes import Box, slices
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group
from stillhouse.parallel.zero import owners
from tests.support import optimizers
from tests.support.engines import as_samples, assert_same_everywhere, on_ranks, weights_of
from tests.support.fake_gpu.runtime import fake_gpu
from tests.support.gradients import their_gradients
from tests.support.nccl_replay import replay
from tests.support.oracle import load_reference, reference_loss
from tests.support.ranks import run_ranks
from tests.support.runs import assert_close_tensors, assert_same_weights, stored
from tests.support.tiny import token_rows
from tests.support.traffic import record_traffic

STEPS = [(token_rows(5, 1), 0.02), (token_rows(1, 2), 0.005), (token_rows(4, 3), 0.01)]
DECAY = 0.3
MUON = {"name": "muon", "weight_decay": DECAY, "eps": 1e-4}
TIED = {"tie_word_embeddings": True}


def function(name):
    return f"{optimizers.__file__}:{name}"


def _wholes(views, mesh):
    """All tensors in one transfer. The engine takes four for each, which would be most of these tests' time."""
    wholes = {}
    for pieces in gather_objects([(box, view.to("cpu").numpy()) for box, view in views], mesh.host):
        for box, values in pieces:
            whole = wholes.setdefault(box.name, torch.full(box.global_shape, torch.nan))
            whole[slices(box.offset, box.size)] = torch.from_numpy(values)
    return wholes


def _train(folder, layout, optim, model=(), steps=STEPS, load=None, save=None):
    """Returns the first weights, and each step's gradients, norm and weights. It saves before the last step."""
    with pytest.MonkeyPatch.context() as patch, open_mesh(**{"device": "cpu"} | layout) as mesh:
        patch.setattr(owners, "ROUND_ELEMENTS", 3000)
        patch.setattr(loss_scaler, "INITIAL_FP16_SCALE", 64.0)
        engine = Engine(Model.from_pretrained(folder, mesh, **dict(model)), optim=optim)
        if load:
            engine.load(load)
        state = engine.parts.state

        def frozen_weights():
            return {name: engine.weight(name) for name in engine.weight_names if name not in engine.trainable_names}

        def read_gradients():
            scaled = _wholes(state.optimizer.gradient_views(), mesh)
            gradients = {name: scaled[name] / state.loss_scaler.loss_scale for name in engine.trainable_names}
            assert torch.equal(engine.gradient(engine.trainable_names[-1]), gradients[engine.trainable_names[-1]])
            return gradients

        frozen = frozen_weights()
        start = frozen | _wholes(state.optimizer.master_views(), mesh)
        found = []
        for rows, lr in steps:
            if save and len(found) == len(steps) - 1:
                engine.save(save)
            loss = engine.forward_backward(as_samples(rows)).metrics["loss"]
            gradients = read_gradients()
            update = engine.optim_step(lr, clear=False)
            torch.testing.assert_close(read_gradients(), gradients, atol=0, rtol=0)
            engine.zero_grad()
            assert not update.skipped
            found.append((gradients, update.grad_norm, frozen | _wholes(state.optimizer.master_views(), mesh), loss))
        torch.testing.assert_close(frozen_weights(), frozen, atol=0, rtol=0)
        return start, found


def _experts(name, tensor, family):
    """Cuts a stack of experts into each one's gate, up and down, as transformers' forward pass does."""
    if not re.search(r"experts\.(gate_up|down)_proj", name):
        return [tensor]
    if "down" in name:
        return list(tensor)
    if family == "gpt_oss":
        return [expert[..., first::2] for expert in tensor for first in (0, 1)]
    return [half for expert in tensor for half in expert.chunk(2)]


def _matrices(name, tensor, family):
    if name.endswith("c_attn.weight"):
        return list(tensor.chunk(3, dim=1))
    if name.endswith("mlp.gate_up_proj.weight"):
        return list(tensor.chunk(2))
    if name.endswith("in_proj_qkv.weight"):  # 3 key heads of 8, and 6 value heads of 4
        return list(tensor.split([24, 24, 24]))
    if name.endswith("qkv_proj.weight"):  # the queries are as wide as the input
        return [tensor[: tensor.shape[1]], *tensor[tensor.shape[1] :].chunk(2)]
    return _experts(name, tensor, family)


def _follow(start, found, family, cut, make, tolerance=1e-5, decay=DECAY):
    """Gives the engine's gradients to the optimizers that `make` returns, whose weights must then be the engine's."""
    weights = {name: start[name].clone() for name in found[0][0]}
    parts = {f"{name} {index}": part for name in weights for index, part in enumerate(cut(name, weights[name], family))}
    leaves = {name: part.clone() for name, part in parts.items()}
    made = make(leaves)
    groups = [group for optimizer in made for group in optimizer.param_groups]
    ratios = [group.get("ratio", 1.0) for group in groups]
    for (_, lr), (gradients, norm, ours, _) in zip(STEPS, found, strict=True):
        for name, gradient in gradients.items():
            for index, part in enumerate(cut(name, gradient, family)):
                leaves[f"{name} {index}"].grad = part.contiguous() * min(1.0, 1 / (norm + 1e-6))
        for group, ratio in zip(groups, ratios, strict=True):
            group["lr"] = lr * ratio
            for leaf in group["params"]:
                leaf.mul_(1 - group["lr"] * decay * (leaf.ndim > 1))
        for optimizer in made:
            optimizer.step()
        for name, part in parts.items():
            part.copy_(leaves[name])
        moved = {name: weights.get(name, start[name]) - start[name] for name in start}
        assert_close_tensors({name: ours[name] - start[name] for name in start}, moved, tolerance)


def _muon_and_adamw(leaves):
    in_layers = [leaf for name, leaf in leaves.items() if re.search(r"\.(layers|h)\.", name) and leaf.ndim == 2]
    others = [leaf for leaf in leaves.values() if not any(leaf is matrix for matrix in in_layers)]
    return [
        torch.optim.Muon(in_layers, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": others}], betas=(0.9, 0.95), eps=1e-4, weight_decay=0),
    ]


def _awkward(leaves):
    optimizer = optimizers.awkward(leaves)
    optimizer.param_groups[1]["ratio"] = 0.25
    return [optimizer]


@pytest.mark.parametrize(
    ("family", "world", "layout"),
    [
        ("llama", 1, {}),
        ("llama", 4, {"tp": 2, "pp": 2}),
        ("llama", 4, {"cp": 2, "zero": 3}),
        ("llama", 2, {"precision": "bf16"}),
        ("llama", 4, {"precision": "fp16", "pp": 2, "zero": 3}),
        ("gpt2", 4, {"tp": 2}),
        ("phi3", 4, {"tp": 4}),
        ("qwen3_moe", 4, {"ep": 2}),
        ("gpt_oss", 4, {"ep": 2, "tp": 2}),
        ("gpt_oss", 1, {}),
        ("qwen3_5_text", 1, {}),
    ],
    ids=str,
)
def test_muon_is_torchs_on_each_matrix_and_adamw_on_the_rest(zoo, family, world, layout):
    folder = zoo(family, **TIED)
    by_rank = on_ranks(world, _train, folder, layout, MUON)
    assert_same_everywhere(by_rank)
    start, found = by_rank[0]
    _follow(start, found, family, _matrices, _muon_and_adamw, tolerance=1e-4)

    # Every rank computes with the new weights, so each gradient is transformers' at those.
    model = load_reference(folder)
    weights = start
    for (rows, _), (gradients, _, after, loss) in zip(STEPS, found, strict=True):
        if family == "qwen3_moe":  # transformers stacks its experts, under other names
            break
        model.load_state_dict(weights, strict=False)
        model.zero_grad()
        expected = reference_loss(model, rows)
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=1e-2 if "precision" in layout else 1e-5)
        assert_close_tensors(gradients, their_gradients(model), 0.1 if "precision" in layout else 1e-4)
        weights = after


class _MatmulDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.dtypes.append(args[0].dtype)
        return operation(*args, **kwargs or {})


def test_muon_multiplies_large_matrices_in_fp32_on_the_cpu():
    ours, theirs = torch.zeros(2, 256, 128)
    ours.grad = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    theirs.grad = ours.grad.clone()
    with _MatmulDtypes() as matmuls:
        Muon({"matrix": ours}).step()
    torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw").step()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()  # sums in another order round to other bf16 values
    assert matmuls.dtypes == [torch.float32] * 15


@pytest.mark.parametrize("model", [{"lora": {"rank": 2}}, {"freeze": {"patterns": ["k_proj", "layers.0"]}}], ids=str)
def test_muon_beside_frozen_weights(zoo, model):
    start, found = on_ranks(4, _train, zoo(), {"tp": 2}, MUON, model)[0]
    _follow(start, found, "llama", _matrices, _muon_and_adamw, tolerance=1e-4)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", (4, {"tp": 2, "pp": 2}), (2, {"zero": 3})),
        ("gpt2", (1, {}), (4, {"tp": 2})),
        ("gpt_oss", (4, {"ep": 2, "zero": 3}), (1, {})),
        ("qwen3_5_moe_text", (2, {"tp": 2}), (2, {"ep": 2})),
    ],
    ids=str,
)
def test_a_function_gets_whole_tensors_and_its_state_loads_on_another_layout(zoo, tmp_path, family, first, second):
    folder = zoo(family, **TIED)
    optim = {"name": optimizers.awkward, "weight_decay": DECAY if family != "qwen3_5_moe_text" else 0.0}
    start, found = on_ranks(first[0], _train, folder, first[1], optim, (), STEPS, None, tmp_path / "saved")[0]
    _, resumed = on_ranks(second[0], _train, folder, second[1], optim, (), STEPS[-1:], tmp_path / "saved")[0]
    for steps in (found, found[:-1] + resumed):
        _follow(start, steps, family, _experts, _awkward, tolerance=1e-4, decay=optim["weight_decay"])


def test_each_group_has_its_own_optimizer_and_rate(zoo):
    """The head is one tensor, so three of the ranks own nothing of its group, and `awkward` asserts on no tensors."""
    groups = [
        {"pattern": "lm_head", "name": function("awkward"), "lr": 0.5},
        {"pattern": "k_proj", "name": "muon"},
        {"pattern": "v_proj", "name": "none"},
        {"pattern": "gate_proj", "name": "adamw"},
    ]
    optim = {"name": "sgd", "lr": 1.0, "eps": 1e-4, "groups": groups}
    start, found = on_ranks(4, _train, zoo(tie_word_embeddings=False), {"tp": 2}, optim)[0]

    def make(leaves):
        def matching(pattern):
            return {name: leaf for name, leaf in leaves.items() if re.search(pattern, name)}

        head = optimizers.awkward(matching("lm_head"))
        head.param_groups[1]["ratio"] = 0.5
        rest = torch.optim.SGD(matching("^(?!.*(lm_head|k_proj|v_proj|gate_proj))").values())
        adamw = torch.optim.AdamW(matching("gate_proj").values(), betas=(0.9, 0.95), eps=1e-4, weight_decay=0)
        return [head, _muon_and_adamw(matching("k_proj"))[0], adamw, rest]

    _follow(start, found, "llama", _matrices, make, tolerance=1e-4, decay=0.0)


@pytest.mark.parametrize("name", ["muon", function("chained")], ids=["muon", "chained"])
def test_a_run_resumes_on_another_layout_and_not_with_another_optimizer(bench, name):
    settings = {"optim.name": name, "optim.lr": 0.01, "optim.schedule": "constant", "train.batch_size": 3}
    settings |= {"data.train": bench.file(token_rows(12)), "train.steps": 4}
    whole = bench.train(settings)
    run = bench.train(settings | {"train.steps": 2})
    halfway = stored(run / "final")
    settings["run.dir"] = run
    assert "optim.name was" in bench.refused(settings | {"optim.name": "adamw"})
    bench.train(settings | {"parallel.tp": 2}, world=2)

    def moved(folder):
        return {name: tensor - halfway[name] for name, tensor in stored(folder / "final").items()}

    # Muon orthogonalizes in bf16, which magnifies the last bits of a gradient. Without its state it is off by half.
    assert_close_tensors(moved(run), moved(whole), 0.05 if name == "muon" else 1e-3)


def test_a_stage_that_unfreezes_gives_muon_the_new_matrices(bench):
    stages = [
        {"name": "head", "steps": 1, "overrides": {"model.freeze.patterns": ["layers"]}},
        {"name": "all", "steps": 1},
    ]
    settings = {"optim.name": "muon", "optim.lr": 0.01, "optim.schedule": "constant"}
    run = bench.train(settings | {"stages": stages})
    alone = bench.train(settings | {"model.path": run / "stages/head", "train.steps": 1})
    assert_same_weights(run / "final", alone / "final", atol=1e-6)

    stages[0]["overrides"] = {"optim.groups": [{"pattern": "mlp", "name": "sgd"}]}
    assert "the same optimizers" in bench.refused(settings | {"stages": stages, "train.stage_mode": "continuous"})


def test_state_that_is_missing_or_another_optimizers_starts_anew(zoo, tmp_path, caplog):
    _train(zoo(), {}, {"name": optimizers.keeps_an_object}, save=tmp_path / "object")
    assert "keeps a value of the type object" in caplog.text
    _train(zoo(), {}, MUON, save=tmp_path / "muon")
    for saved, name in [("object", optimizers.keeps_an_object), ("muon", optimizers.adafactor), ("muon", "adamw")]:
        caplog.clear()
        _train(zoo(), {}, {"name": name}, steps=STEPS[:1], load=tmp_path / saved)
        assert "the optimizer starts anew" in caplog.text


def test_loading_takes_an_engine_back_to_its_checkpoint(zoo, tmp_path):
    with open_mesh(device="cpu", precision="bf16") as mesh:
        engine = Engine(Model.from_pretrained(zoo(), mesh), optim={"name": optimizers.awkward})
        weights = []
        for action in (None, engine.save, engine.load):
            if action:
                action(tmp_path / "saved")
            engine.forward_backward(as_samples(token_rows()))
            engine.optim_step(0.01)
            weights.append(weights_of(engine))
    torch.testing.assert_close(weights[1], weights[2], atol=0, rtol=0)


FAULTS = {
    "raises": "raised ZeroDivisionError",
    "returns_nothing": "returned None",
    "leaves_out": "left out 1 of its tensors",
    "copies": "not copies",
    "needs_closure": "needs no closure",
    "has_no_rate": "without a number as `lr`",
    "fails_in_step": "raised RuntimeError: SparseAdam",
}


def _refusals(folder):
    messages = {}
    with open_mesh(device="cpu", pp=2) as mesh:
        for fault in FAULTS:
            with pytest.raises(UserError) as caught:
                engine = Engine(Model.from_pretrained(folder, mesh), optim={"name": function(fault)})
                engine.forward_backward(as_samples(token_rows()))
                engine.optim_step()
            messages[fault] = str(caught.value)
    return messages


def test_a_fault_on_one_rank_is_named_on_all(zoo):
    for messages in on_ranks(4, _refusals, zoo()):
        for fault, words in FAULTS.items():
            assert f":{fault} on rank 3 " in messages[fault] and words in messages[fault]


def test_bad_names_are_refused(bench):
    assert "Choose from: adamw, muon" in bench.refused({"optim.name": "lion"})
    assert "optim.groups.name cannot be" in bench.refused({"optim.groups": [{"pattern": "mlp", "name": "lion"}]})
    assert "has no function lion" in bench.refused({"optim.name": function("lion")})
    later = [{"name": "a", "steps": 1}, {"name": "b", "steps": 1, "overrides": {"optim.name": function("lion")}}]
    assert "has no function lion" in bench.refused({"stages": later, "run.dir": bench.folder / "unused"})
    assert not (bench.folder / "unused/checkpoints").exists()
    assert "matches none" in bench.refused({"optim.groups": [{"pattern": "lm_head", "name": "muon"}]})


def test_adamws_settings_beside_a_function_warn(zoo, caplog):
    _train(zoo(), {}, {"name": optimizers.adafactor, "eps": 1e-4}, steps=[])
    assert "optim.eps has no effect" in caplog.text


def _on_fake_gpu(folder, saved):
    optim = {"name": "muon", "groups": [{"pattern": "embed_tokens|norm", "name": optimizers.adafactor}]}
    layout = {"device": "cuda", "pp": 2, "zero": 3}
    with fake_gpu():
        _train(folder, layout, optim, steps=STEPS[:2], save=saved)
        _train(folder, layout, optim, steps=STEPS[:1], load=saved)


def test_each_tensor_keeps_its_place_on_a_fake_gpu(zoo, tmp_path):
    run_ranks(4, _on_fake_gpu, zoo(**TIED), tmp_path / "saved")
    assert "optimizer/model.norm.weight@0" in stored(tmp_path / "saved")


def _record_traffic(config):
    with record_traffic() as events:
        train(config)
    return events


def test_the_transfers_cannot_deadlock_and_are_few(bench):
    settings = {"model.path": bench.zoo(**TIED), "parallel": {"pp": 2, "tp": 2}, "train.steps": 2, "optim.name": "muon"}
    settings["optim.groups"] = [{"pattern": "embed_tokens", "name": function("adafactor")}]
    counts = replay(run_ranks(4, _record_traffic, load_config(bench.config(settings))))
    # To connect, to gather the weights, and two in each step: for Muon on both stages, and for Adafactor on the first.
    assert counts["stage", "all_to_all"] == 3 * (1 + 1 + 2 * 2) + 1


def test_owners_share_the_tensors_evenly_and_rounds_are_bounded(monkeypatch):
    monkeypatch.setattr(owners, "ROUND_ELEMENTS", 4000)
    shapes = {f"matrix {number}": (8 * (1 + number % 7), 50) for number in range(90)}
    boxes = [
        [Box(name, shape, (rank * shape[0] // 4, 0), (shape[0] // 4, 50), (0, 0)) for name, shape in shapes.items()]
        for rank in range(4)
    ]
    exchanges = [owners.OwnerExchange(boxes, Group((0, 1, 2, 3), rank), torch.device("cpu")) for rank in range(4)]

    def elements(names):
        return sum(shapes[name][0] * 50 for name in names)

    assert sorted(name for exchange in exchanges for name in exchange.owned) == sorted(shapes)
    assert max(elements(exchange.owned) for exchange in exchanges) <= 1.02 * elements(shapes) / 4
    assert max(elements(each.owned) for exchange in exchanges for each in exchange.rounds) <= 4000
    assert len(exchanges[0].rounds) <= 1.3 * elements(shapes) / 4 / 4000
