"""The files that go with the weights in a checkpoint, and so in an export."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.student import with_config_entries
from stillhouse.core.checkpoint.hf.adapters import ADAPTER_CONFIG
from stillhouse.core.checkpoint.hf.card import CARD_FILE, model_card
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.data.tokens.images import PROCESSOR_FILES
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.utils.files import write_json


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


def _copy_model_code(student: Pretrained, folder: Path) -> dict[str, Any]:
    """Copies the model's own code into `folder`. Returns the student's config, without `auto_map` if there is none."""
    if "auto_map" not in student.config:
        return student.config
    paths = list(student.folder.path.glob("*.py")) if student.folder else []
    for path in paths:
        shutil.copyfile(path, folder / path.name)
    return {key: value for key, value in student.config.items() if paths or key != "auto_map"}


def _write_configs(student: Pretrained, folder: Path) -> None:
    if student.adapter_config:
        write_json(folder / ADAPTER_CONFIG, student.adapter_config)
    else:
        write_json(folder / "config.json", _copy_model_code(student, folder))
    if student.generation_config:
        write_json(folder / "generation_config.json", student.generation_config)
    for name in PROCESSOR_FILES:
        if student.folder is not None and (student.folder.path / name).is_file():
            shutil.copyfile(student.folder.path / name, folder / name)


def _tokenizer_files(inputs: Inputs) -> dict[str, bytes]:
    if inputs.tokenizer_files is None:
        return {}
    keeps_model_config = not inputs.config.model.tokenizer and not inputs.student.adapter_config
    return inputs.tokenizer_files.export(inputs.text_format.tokenizer, keeps_model_config)


def _card(inputs: Inputs, run_config: Config | None) -> str:
    # A run without stages is described by its resolved config, which also knows the precision.
    config = run_config if run_config and run_config.stages else inputs.config
    base = inputs.student.base
    cached_teacher = inputs.manifest.teacher_names[0] if inputs.manifest else None
    return model_card(config, base.name if base else None, cached_teacher)


def carried_tensors(student: Pretrained, weights: Tensors) -> Tensors:
    """Returns the tensors of modules that the model does not run, but that its export must have."""
    if student.spec.adapters:
        return {}
    return {name: tensor for name, tensor in weights.items() if name.startswith(CARRIED)}


def describe_model(inputs: Inputs, folder: Path, run_config: Config | None = None) -> None:
    """Writes the configs, the tokenizer and the model card. `run_config` is the whole run's, with its stages."""
    _write_configs(_stopping_as_trained(inputs.student, inputs.text_format), folder)
    if not inputs.export_files:
        inputs.export_files.update(_tokenizer_files(inputs) | {CARD_FILE: _card(inputs, run_config).encode()})
    for name, content in inputs.export_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
