"""What holds for every family, as student and as teacher. Their tiny configs are in tests/support/families/."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import CONFIG_MAPPING

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.data.rows.types import Tokens
from stillhouse.core.data.tokens.images import ImageReader, place_images
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import sample
from stillhouse.core.model.families import FAMILIES
from stillhouse.core.model.flops import Flops
from stillhouse.core.model.spec import ShortConvSpec
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.planning.activations import Activations
from stillhouse.core.utils.device import OffloadStream
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.parallel.mesh import open_mesh
from stillhouse.tools.benchmarks.measure import retained_bytes
from tests.core.model.test_vision import pictured
from tests.support.families import IMAGE_TOKEN, cases, steadying
from tests.support.models import assert_same_logits, build_model, edited, gradients, make_pack
from tests.support.oracle import load_reference, model_inputs, reference_loss
from tests.support.runs import (
    KEPT_RANKS,
    PROBE,
    assert_export_has_the_step,
    assert_step_matches,
    refusal,
    stored,
    train_file,
)
from tests.support.tiny import WITH_IMAGES, tree_rows

CPU = torch.device("cpu")
PARTS = ["norm", "attn_up_proj", "attn", "attn_down_proj", "mlp_act", "mlp"]
PROMPTS = [list(range(3, 3 + length)) for length in (1, 4, 9)]
SHIPPED = {name: case for name, case in cases().items() if case.shipped}


def model_type(name):
    return SHIPPED[name].model_type or name


def param(name, *more, label=""):
    is_missing = model_type(name) not in CONFIG_MAPPING
    mark = pytest.mark.skipif(is_missing, reason="this release of transformers lacks the family")
    return pytest.param(name, *more, marks=mark, id=name + label)


def with_each(field):
    """Every family with each of the changes that its case lists in `field`."""
    return [
        param(name, changes, label=f"-{number}")
        for name, case in SHIPPED.items()
        for number, changes in enumerate(getattr(case, field))
    ]


every_family = pytest.mark.parametrize("family", [param(name) for name in SHIPPED])


def spec_of(folder):
    return open_model(str(folder), None, "model.path").spec


def forward(model, documents=2):
    return model.forward(0, torch.arange(16 * documents) % 32, make_pack([16] * documents))


def sampled(model, new_tokens):
    """Two completions of each prompt."""
    requests = [Request(prompt, new_tokens, [(len(prompt), 0), (len(prompt), 1)]) for prompt in PROMPTS]
    limits = DecoderLimits(rows=6, length=18, new_tokens=new_tokens, cache_bytes=2**30, prefill_tokens=12)
    return sample(Decoder(model, limits), requests, Sampling(SamplingParams(1.0), frozenset()))[0]


@torch.no_grad()
def assert_samples_are_the_models(by_prompt, folder, new_tokens):
    reference = load_reference(folder)
    for prompt, completions in zip(PROMPTS, by_prompt, strict=True):
        assert [len(completion.ids) for completion in completions] == [new_tokens] * 2
        ids = torch.tensor([[*prompt, *completion.ids] for completion in completions])
        logprobs = reference(ids[:, :-1]).logits[:, -new_tokens:].log_softmax(2)
        expected = logprobs.gather(2, ids[:, -new_tokens:, None])[..., 0]
        found = torch.tensor([completion.logprobs for completion in completions])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_every_registered_family_has_a_case():
    assert set(map(model_type, SHIPPED)) == set(FAMILIES)


@pytest.mark.parametrize(("family", "changes"), [param(name, {}) for name in SHIPPED] + with_each("variants"))
def test_in_one_process(bench, family, changes):
    """Packed logits, samples, and a step of distillation from the teacher's top 8, with its export."""
    student = bench.zoo(family, **changes)
    assert_same_logits(student)
    assert_samples_are_the_models(sampled(build_model(student), 9), student, 9)
    teacher = {"teacher.path": bench.zoo(family, 1), "teacher.top_k": 8, "loss.ce_weight": 0.5}
    run = bench.check_parity({"model.path": student} | teacher, tolerance=5e-5)
    assert_export_has_the_step(run, student)


def whole_layout(spec):
    """Four ranks. With experts, ep takes the place of pp, which LoRA's gradients still cross."""
    return {"parallel.ep": 2, "parallel.pp": 1} if spec.experts else {"parallel.virtual_stages": 2}


def lora_tolerance(spec):
    """Through DeltaNet layers, fp32 rounding reaches 6e-5 of an adapter's smallest gradients."""
    return 1.5e-4 if spec.has_delta_net else 5e-5


def _train_and_sample(configs, folder):
    for config in configs:
        train_file(config)
    with open_mesh(CPU, tp=2, pp=2) as mesh:
        return sampled(build_model(folder, mesh=mesh, chunks=4), 4)


@pytest.mark.parametrize("family", [param(name) for name in SHIPPED if name not in WITH_IMAGES])
def test_on_several_ranks(bench, family):
    """A step of all weights beside a whole-vocabulary teacher, a step of LoRA, and samples through the adapter."""
    student = bench.zoo(family, **steadying(family))
    teacher = bench.zoo(family, 1)
    spec = spec_of(student)
    adapter = bench.zoo.full_adapter(student)
    rows = tree_rows()[:4]
    common = PROBE | {"model.path": student, "data.train": bench.file(rows)}
    common |= {"parallel.tp": 2, "parallel.pp": 2}
    whole = {"run.dir": bench.folder / "whole", "teacher.path": teacher, "teacher.top_k": 0, "loss.ce_weight": 0.5}
    whole |= {"model.recompute": PARTS} | whole_layout(spec)
    lora = {"run.dir": bench.folder / "lora", "model.lora.path": adapter}
    lora |= {"model.recompute": ["layer"], "parallel.sequence_parallel": False}

    configs = [bench.config(common | whole), bench.config(common | lora)]
    samples = KEPT_RANKS.run(4, _train_and_sample, configs, adapter)

    model = load_reference(student)
    loss = reference_loss(model, rows, load_reference(teacher), ce_weight=0.5)
    assert_step_matches(bench.folder / "whole", model, loss, tolerance=5e-5)
    model = load_reference(adapter)
    assert_step_matches(bench.folder / "lora", model, reference_loss(model, rows), tolerance=lora_tolerance(spec))
    assert_export_has_the_step(bench.folder / "whole", student)
    assert_export_has_the_step(bench.folder / "lora", adapter)
    assert_samples_are_the_models(samples[0], adapter, 4)


def _train_and_sample_with_images(configs, folder, ids, paths):
    for config in configs:
        train_file(config)
    with open_mesh(CPU, tp=2, pp=2) as mesh:
        model = build_model(folder, mesh=mesh, chunks=4)
        reader = ImageReader(model.spec.vision, open_model(str(folder), None, "model.path").folder.path)
        _, images = place_images(
            Tokens(ids, ids), [reader.inspect(path.name, path.parent) for path in paths], IMAGE_TOKEN
        )
        limits = DecoderLimits(rows=2, length=128, new_tokens=4, cache_bytes=2**30, prefill_tokens=128)
        sampling = Sampling(SamplingParams(1.0), frozenset(), read_pixels=reader.pixels)
        requests = [Request(ids, 4, [(0, 0)], images=images), Request([3, 4], 4, [(1, 0)])]
        return sample(Decoder(model, limits), requests, sampling)[0][0][0]


@pytest.mark.parametrize("family", [param(name) for name in WITH_IMAGES])
def test_with_images_on_several_ranks(bench, family):
    """The same, with images and text in one batch. In some packs one tensor-parallel rank has none, or both."""
    settings, rows = pictured(bench, family=family)
    student = settings["model.path"] = bench.zoo(family, **steadying(family))
    teacher = bench.zoo(family, 1)
    spec = spec_of(student).with_vision()
    adapter = bench.zoo.full_adapter(student)
    common = PROBE | settings | {"parallel.tp": 2, "parallel.pp": 2, "train.micro_batch_tokens": 80}
    whole = {"run.dir": bench.folder / "whole", "teacher.path": teacher, "teacher.top_k": 0, "loss.ce_weight": 0.5}
    whole |= {"model.recompute": [*PARTS, "visual"]} | whole_layout(spec)
    lora = {"run.dir": bench.folder / "lora", "model.lora.path": adapter, "model.activation_offloading": True}
    lora |= {"model.recompute": ["layer"], "parallel.sequence_parallel": False}

    configs = [bench.config(common | whole), bench.config(common | lora)]
    prompt = rows[0]["input_ids"]
    paths = sorted(bench.folder.glob("0-*.png"))
    completion, *_ = KEPT_RANKS.run(4, _train_and_sample_with_images, configs, adapter, prompt, paths)

    model = load_reference(student)
    loss = reference_loss(model, rows, load_reference(teacher), ce_weight=0.5)
    assert_step_matches(bench.folder / "whole", model, loss, tolerance=5e-5)
    model = load_reference(adapter)
    assert_step_matches(bench.folder / "lora", model, reference_loss(model, rows), tolerance=lora_tolerance(spec))
    assert_export_has_the_step(bench.folder / "whole", student)
    assert_export_has_the_step(bench.folder / "lora", adapter)
    # transformers would take a sampled image token for a part of an image.
    drawn = completion.ids[: [*completion.ids, IMAGE_TOKEN].index(IMAGE_TOKEN)]
    logits = model(**model_inputs(rows[0] | {"input_ids": prompt + drawn[:-1]})).logits[0, -len(drawn) :]
    expected = logits.log_softmax(1)[range(len(drawn)), drawn]
    assert len(drawn) > 2 and completion.logprobs[: len(drawn)] == pytest.approx(expected.tolist(), abs=1e-4)


@every_family
def test_the_export_of_an_unchanged_model_is_bit_equal(bench, family):
    run = bench.train({"model.path": bench.zoo(family), "optim.name": "none"})
    torch.testing.assert_close(stored(run / "final"), stored(bench.zoo(family)), atol=0, rtol=0)
    assert_same_logits(bench.zoo(family), run / "final")


@every_family
def test_recompute_and_offload_leave_the_gradients_bit_equal(zoo, family):
    model = build_model(zoo(family))

    def gradients_with(recompute, link=None):
        model.recompute = recompute
        model.offload_stream = link
        for weight in model.weights:
            if weight.trainable:
                weight.grad.zero_()
        forward(model).square().sum().backward()
        return gradients(model)

    expected = gradients_with([])
    for recompute in [[], *([part] for part in PARTS), PARTS, ["layer"]]:
        assert torch.equal(gradients_with(recompute, OffloadStream(CPU)), expected), recompute


@every_family
def test_the_flop_formula_counts_transformers_matmuls(zoo, family):
    spec = spec_of(zoo(family))
    tokens = 20
    with FlopCounterMode(display=False) as counter:
        load_reference(zoo(family))(torch.arange(tokens)[None]).logits.sum().backward()
    counted = counter.get_flop_counts()["Global"]
    flops = Flops.of(spec, weight_shapes(spec))
    matmuls = counted[torch.ops.aten.mm] + counted.get(torch.ops.aten.addmm, 0)
    convolutions = [layer.mixer for layer in spec.layer_specs if isinstance(layer.mixer, ShortConvSpec)]
    matmuls += sum(3 * 2 * tokens * mixer.width * mixer.taps for mixer in convolutions)  # theirs run over padding too
    if spec.has_delta_net:  # transformers runs the recurrence in padded chunks, so only a bound is shared
        assert matmuls < flops.count(np.array([tokens]), tokens) < 1.4 * matmuls
        return
    assert (flops.per_token + flops.per_target) * tokens == pytest.approx(matmuls, rel=1e-9)
    # transformers scores all pairs before it masks them, and some of its releases make rope's angles in a matmul.
    assert sum(flops.per_pair.values()) * tokens**2 == pytest.approx(counted[torch.ops.aten.bmm], rel=0.01)


@every_family
def test_the_planner_counts_what_the_layers_keep(zoo, family):
    """Running the layers twice adds what they keep, and nothing of the embedding or the final norm."""
    model = build_model(zoo(family))
    spec = model.spec
    layers = model.chunks[0].layers
    sizes = Activations(
        hidden=spec.hidden,
        tp=1,
        sequence_parallel=False,
        element_bytes=4,
        on_gpu=False,
        longest_document=16,
        keeps_scores=model.attention_path == "maths",
    )
    for model.recompute in [[], ["norm", "mlp"]]:
        once = retained_bytes(lambda: forward(model, documents=4), CPU)
        layers.extend(list(layers))
        twice = retained_bytes(lambda: forward(model, documents=4), CPU)
        del layers[spec.layers :]
        planned = 64 * sum(sizes.kept(layer, model.recompute) for layer in spec.layer_specs)
        assert planned == pytest.approx(twice - once, rel=0.1), model.recompute


@pytest.mark.parametrize(("family", "changes"), with_each("refused"))
def test_what_cannot_be_honoured_is_refused_by_name(zoo, tmp_path, family, changes):
    assert list(changes)[-1] in refusal(spec_of, edited(zoo(family), tmp_path / "model", **changes))
