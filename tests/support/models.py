"""Builds the model directly, for tests below the level of a whole run."""

import json
import shutil

import torch

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.model.batch import Pack
from stillhouse.core.model.layout import split_layers
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.zero.buffers import GradientBuffers
from tests.support.oracle import load_reference

DOCUMENTS = [torch.arange(3, 14), torch.tensor([5]), torch.arange(50, 20, -1)]


def build_model(
    folder, dtype=torch.float32, device="cpu", is_trainable=lambda name: True, mesh=None, chunks=1, **options
):
    source = open_model(str(folder), None, "model.path")
    mesh, stages = mesh or Mesh(torch.device(device)), split_layers(source.spec, chunks)
    model = Transformer(source.spec, mesh, dtype, is_trainable=is_trainable, chunk_layers=stages, **options)
    GradientBuffers(model.weights, model.mesh, dtype)
    load_weights(model, source.weights())
    return model


def make_pack(lengths, device="cpu"):
    positions = torch.cat([torch.arange(length) for length in lengths])
    return Pack(lengths, positions.to(device), torch.tensor([0, *lengths]).cumsum(0).int().to(device))


def packed_logits(model, documents):
    pack = make_pack([len(document) for document in documents], model.mesh.device)
    with torch.no_grad():
        hidden = model.forward(0, torch.cat(documents).to(model.mesh.device), pack)
    logits, cap = hidden @ model.vocab().weight.T, model.spec.logit_softcap
    return logits if cap is None else cap * torch.tanh(logits / cap)


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.weights if weight.trainable])


@torch.no_grad()
def assert_same_logits(folder, reference=None, **options):
    """Ours of `folder`, on packed documents, are transformers' of `reference` on each document alone."""
    reference = load_reference(reference or folder)
    expected = torch.cat([reference(document[None]).logits[0] for document in DOCUMENTS])
    torch.testing.assert_close(packed_logits(build_model(folder, **options), DOCUMENTS), expected, atol=2e-5, rtol=1e-5)


def edited(source, target, drop=(), **changes):
    """A copy of a model with changes to the config of its language model."""
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    text_config = config.get("text_config") or config
    text_config |= changes
    for key in drop:
        text_config.pop(key, None)
    (target / "config.json").write_text(json.dumps(config))
    return target
