"""Builds a command's models on its mesh: the student, the reference and the teacher."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.mesh import connect
from stillhouse.core.checkpoint.hf.adapters import with_stored_adapter
from stillhouse.core.checkpoint.hf.folders import Folder, find_folder
from stillhouse.core.checkpoint.hf.pretrained import load_weights, read_pretrained
from stillhouse.core.checkpoint.hf.surgery import with_vision
from stillhouse.core.checkpoint.starting_adapter import StartingAdapter
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.model.transformer import Transformer, lockstep_group, shard_weights
from stillhouse.core.monitoring.console import show_model
from stillhouse.core.objectives.objective import needs_reference
from stillhouse.core.training.batches import Reference
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh


def join_mesh(inputs: Inputs) -> AbstractContextManager[Mesh]:
    return connect(inputs.config.parallel, inputs.device)


def shared_options(inputs: Inputs) -> dict[str, Any]:
    """Returns the options of `Transformer` that the student and the teacher have in common."""
    return {
        "scored_rows": inputs.scored_rows,
        "dispatch": inputs.config.parallel.token_dispatch,
        "backend": "compile" if inputs.config.train.compile else "auto",
    }


def build_model(inputs: Inputs, mesh: Mesh, trainable: Collection[str] = (), role: str = "model") -> Transformer:
    """Builds the student, without its weights."""
    settings = inputs.config.model
    spec = inputs.student.spec
    model = Transformer(
        spec if trainable else replace(spec, stream_projections={}),  # only training uses those
        mesh,
        inputs.dtype,
        is_trainable=set(trainable).__contains__,
        chunk_layers=inputs.chunk_layers,
        recompute=settings.recompute,
        offload=settings.activation_offloading,
        offload_vision=settings.visual_activation_offloading,
        quantized=bool(settings.quantize),
        rounded=bool(settings.quantize_aware and trainable),
        attention=settings.attention,
        **shared_options(inputs),
    )
    shard_weights(model, inputs.config.parallel.zero)
    show_model(role, inputs.student.name, model, list(trainable))
    return model


def build_batcher(
    inputs: Inputs, model: Transformer, micro_batch_tokens: int, tree_tokens: int = 0, reads_every_token: bool = False
) -> MicroBatcher:
    """Returns the model's batcher. Routers' losses and pruning read every token, and not only the targets."""
    config = inputs.config
    images = inputs.text_format.images
    spec = model.spec
    # Dropout's masks are drawn for a whole pack, and the hidden-state loss finds its targets by their rows in that.
    has_dropout = any([*astuple(spec.dropout), *(adapter.dropout for adapter in spec.adapters.values())])
    needs_whole_last_layer = reads_every_token or has_dropout or bool(config.loss.hidden_weight)
    return MicroBatcher(
        mesh=model.mesh,
        lockstep=lockstep_group(model),
        budget=micro_batch_tokens if config.data.packing else 0,
        by_stage=config.parallel.distributed_dataloading,
        read_pixels=images.pixels if images else None,
        # A cache is filled sample by sample, whatever their rows.
        samples_per_row=1 if inputs.kind.command == "cache" else inputs.kind.samples_per_row,
        shares_prefixes=config.data.share_prefixes,
        tree_budget=tree_tokens,
        short_length=spec.short_length,
        keeps_ends=reads_every_token,
        narrows_last_layer=bool(model.chunk_layers[-1]) and not needs_whole_last_layer,
    )


def uses_reference(inputs: Inputs) -> bool:
    return needs_reference(inputs.losses.training)


def reference_export(export: Path) -> Folder:
    """Returns an earlier stage's export, which a later stage has as its reference model."""
    if not export.is_dir():
        raise UserError(f"{export} is missing, and it holds the reference model of this stage. Restore it")
    return find_folder(str(export), None, "run.dir")


def trained_weights(folder: Folder, inputs: Inputs) -> Tensors:
    """Returns the student's weights as they are in a checkpoint or an export of its run."""
    base = inputs.student.base
    if base is None:
        model = read_pretrained(folder, inputs.config.model.family)
        return (with_vision(model) if inputs.student.spec.vision else model).weights()
    # An adapter that was trained on text has nothing for an optional encoder. There the new one stays, which adds zero.
    return inputs.student.weights() | with_stored_adapter(base, folder).weights()


def load_reference(inputs: Inputs, student: Transformer, starting_weights: Callable[[], Tensors] | None) -> Reference:
    """Returns the student as it is with `starting_weights`. If those are not known, an adapter's base serves."""
    base = inputs.student.base
    if starting_weights is not None and base is not None:
        return Reference(student, StartingAdapter.load(student, starting_weights()))
    if student.spec.switches_to_base:
        return Reference(student)
    if base is not None:  # its adapter replaces whole tensors
        inputs = replace(inputs, student=base)
        starting_weights = base.weights
    if starting_weights is None:
        log.warning(
            "The reference is the model that is being evaluated, so a DPO margin is 0. "
            "`stillhouse eval RUN_DIR` compares with the run's own reference model"
        )
        return Reference(student)
    reference = build_model(inputs, student.mesh, role="reference")
    load_weights(reference, starting_weights())
    return Reference(reference)
