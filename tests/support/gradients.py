"""Reads a run's gradients through its engine, and gives those of transformers the same names."""

import re

from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

FILE = "gradients.safetensors"
PEFT_PARTS = r"^base_model\.model\.|(?<=magnitude_vector)\.default\.weight|(\.modules_to_save)?\.default"


def record(event, step, engine, run_dir):
    """A callback that leaves the first step's whole gradients in the run's folder."""
    if event == "step" and step == 1:
        gradients = {name: engine.gradient(name) for name in engine.trainable_names}
        if engine.mesh.is_main:
            save_file(gradients, run_dir / FILE)


def recorded_gradients(run):
    return load_file(run / FILE)


def by_checkpoint_name(model, tensors):
    """Returns tensors that are named and fused as `model`'s parameters are, in the form that a checkpoint has."""
    if hasattr(model, "peft_config"):
        return {re.sub(PEFT_PARTS, "", name): tensor for name, tensor in tensors.items()}
    return revert_weight_conversion(model, tensors)


def their_gradients(model, frozen=None):
    """`frozen` is a regex of the parameters to leave out."""
    gradients = {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None and not (frozen and re.search(frozen, name))
    }
    return by_checkpoint_name(model, gradients)
