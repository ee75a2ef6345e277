"""The files that go with the weights in a checkpoint, and so in an export."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.student import with_config_entries
from stillhouse.core.checkpoint.hf.card import CARD_FILE, model_card, origin_of
from stillhouse.core.checkpoint.hf.peft_format import ADAPTER_CONFIG
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.tokenizer_files import read_files
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.publishing import Files
from stillhouse.core.checkpoint.rounding import kept_in_fp32
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.data.tokens.images import PROCESSOR_FILES
from stillhouse.core.data.tokens.text_format import TextFormat


def _stopping_as_trained(student: Pretrained, text_format: TextFormat) -> Pretrained:
    """Returns `student`, set to stop where training taught it to."""
    end_of_turn = text_format.end_of_turn_id
    if end_of_turn is None or end_of_turn in student.stop_ids:
        return student
    # The old stop token still ends plain text.
    generation_config = student.generation_config | {"eos_token_id": [end_of_turn, *student.stop_ids]}
    generation_config.pop("_from_model_config", None)
    if end_of_turn == text_format.tokenizer.eos_token_id:
        student = with_config_entries(student, eos_token_id=end_of_turn)
    return replace(student, generation_config=generation_config)


def _config_files(student: Pretrained) -> dict[str, Any]:
    """Returns the configs of the model, of generation and of the image processor, and the model's own code."""
    folder = student.folder
    files: dict[str, Any] = read_files(folder.path, PROCESSOR_FILES) if folder else {}
    if student.generation_config:
        files["generation_config.json"] = student.generation_config
    if student.adapter_config:
        return files | {ADAPTER_CONFIG: student.adapter_config}
    code = read_files(folder.path, ("*.py",)) if folder and "auto_map" in student.config else {}
    config = {key: value for key, value in student.exported_config.items() if code or key != "auto_map"}
    return files | code | {"config.json": config}


def carried_tensors(student: Pretrained, weights: Tensors) -> Tensors:
    """Returns the tensors of modules that the model does not run, but that its export must have."""
    if student.spec.adapters:
        return {CARRIED + name: tensor for name, tensor in student.carried_adapter.items()}
    return {name: tensor for name, tensor in weights.items() if name.startswith(CARRIED)}


def fp32_source(student: Pretrained) -> dict[str, Tensor]:
    """Returns the values of the few tensors that the student's source keeps in fp32."""
    weights = {} if student.spec.adapters else student.weights()
    return {
        name: torch.cat(list(weights[name].blocks(torch.float32)))
        for name in kept_in_fp32(weights)
        if weights[name].shape
    }


def run_card(stages: Sequence[Inputs], run_config: Config | None = None) -> str:
    """Returns the model card of a run with these stages. `run_config` is the whole run's."""
    student = stages[0].student
    # A run without stages is described by its resolved config, which also knows the precision.
    config = run_config if run_config and run_config.stages else stages[0].config
    manifests = (inputs.teachers[0].manifest for inputs in stages if len(inputs.teachers) == 1)
    cached_teacher = next((manifest.teacher_names[0] for manifest in manifests if manifest), None)
    return model_card(config, student.base.name if student.base else None, cached_teacher, origin_of(student))


def model_files(inputs: Inputs, card: str | None = None) -> Files:
    """Returns the configs, the tokenizer and the model card. That is by default of a run with these inputs alone."""
    student = inputs.student
    files = _config_files(_stopping_as_trained(student, inputs.text_format))
    if inputs.tokenizer_files is not None:
        keeps_model_config = not inputs.config.model.tokenizer and not student.adapter_config
        files |= inputs.tokenizer_files.export(inputs.text_format.tokenizer, keeps_model_config)
    return files | {CARD_FILE: card or run_card([inputs])}
