"""Builds the model directly, for tests below the level of a whole run."""

import torch

from stillhouse.core.checkpoint.models import open_model
from stillhouse.core.checkpoint.pretrained import load_weights
from stillhouse.core.model.layout import split_layers
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.buffers import GradientBuffers
from stillhouse.parallel.mesh import Mesh


def build_model(
    folder, dtype=torch.float32, device="cpu", is_trainable=lambda name: True, mesh=None, chunks=1, **options
):
    source = open_model(str(folder), None, "model.path")
    mesh, stages = mesh or Mesh(torch.device(device)), split_layers(source.spec, chunks)
    model = Transformer(source.spec, mesh, dtype, is_trainable=is_trainable, stages=stages, **options)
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
