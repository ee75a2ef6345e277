"""Reads and checks all that a job is given, short of the weights' values. Needs no other rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.pretrained import Pretrained, find_folder, find_pretrained
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import resolve, unused_settings
from stillhouse.core.data.dataset import Dataset, load_dataset
from stillhouse.core.data.tokenizer import TextFormat, check_same_vocabulary, choose_format, load_tokenizer
from stillhouse.core.device import DTYPES, select_device, select_precision
from stillhouse.core.errors import UserError
from stillhouse.core.files import write_json
from stillhouse.core.logs import log
from stillhouse.core.model.layout import check_layout, split_layers
from stillhouse.parallel.mesh import launched_world_size


@dataclass(frozen=True)
class Inputs:
    config: Config  # resolved
    device: torch.device
    student: Pretrained
    teacher: Pretrained | None
    stages: list[range]  # the student's layers, by pipeline chunk
    scored_rows: int
    text_format: TextFormat
    datasets: dict[str, Dataset]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.run.precision]

    def describe_model(self, folder: Path) -> None:
        """Writes the student's config and tokenizer, set to stop where training taught it to."""
        student, tokenizer, end = self.student, self.text_format.tokenizer, self.text_format.end_of_turn_id
        config, generation = dict(student.config), dict(student.generation_config)
        if end is not None and end not in student.stop_ids:
            # The old stop token still ends plain text.
            generation["eos_token_id"] = [end, *student.stop_ids]
            generation.pop("_from_model_config", None)
            if end == tokenizer.eos_token_id:
                config["eos_token_id"] = end
        write_json(folder / "config.json", config)
        if generation:
            write_json(folder / "generation_config.json", generation)
        if tokenizer is not None:
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # the tokenizers library reports a full disk as a plain exception
                raise OSError(str(error)) from error


def _tokenizer(config: Config, name: str, revision: str | None, key: str) -> Any:
    trusted = config.model.trust_remote_code
    return load_tokenizer(find_folder(name, revision, key, with_code=trusted), trusted)


def _text_format(config: Config, student: Pretrained, teacher: Pretrained | None) -> TextFormat:
    model = config.model
    if model.tokenizer is None:
        tokenizer = _tokenizer(config, model.path, model.revision, "model.path")
    elif (tokenizer := _tokenizer(config, model.tokenizer, None, "model.tokenizer")) is None:
        raise UserError(f"model.tokenizer: {model.tokenizer} holds no tokenizer")
    if teacher is None:
        return choose_format(tokenizer, None, config.data)
    teacher_tokenizer = _tokenizer(config, teacher.name, config.teacher.revision, "teacher.path")
    check_same_vocabulary(tokenizer, teacher_tokenizer)
    form = choose_format(tokenizer, teacher_tokenizer, config.data)
    ours, theirs = student.stop_ids, teacher.stop_ids
    if ours and theirs and not set(ours) & set(theirs):
        remedy = "; the export will stop on both" if form.end_of_turn_id in theirs else ", so it may not learn to stop"
        log.warning("The student stops on token id %s and the teacher on %s%s", *map(_listed, (ours, theirs)), remedy)
    return form


def _listed(ids: list[int]) -> str:
    return " or ".join(map(str, ids))


def _check_lengths(model: Pretrained, datasets: dict[str, Dataset]) -> None:
    longest, limit = max(int(dataset.lengths.max()) for dataset in datasets.values()), model.spec.max_positions
    if longest > limit and model.spec.rope is None:
        raise UserError(
            f"A sample has {longest} tokens, but {model.name} has {limit} positions. Set model.max_seq_len={limit}"
        )
    if longest > limit:
        log.warning("A sample has %d tokens, but %s was made for %d", longest, model.name, limit)


def read_inputs(config: Config, splits: list[str]) -> Inputs:
    """Of `splits`, those that the config names are loaded."""
    for sentence in unused_settings(config):
        log.warning("%s", sentence)
    config = resolve(config)
    run, parallel = config.run, config.parallel
    device = select_device(run.device)
    run.device, run.precision = device.type, select_precision(run.precision, device)
    if run.export_dtype == "auto":
        run.export_dtype = run.precision
    if config.loss.divergence == "reverse_kl" and config.teacher.top_k:
        log.warning(
            "Sparse reverse KL on fixed data is biased: what the student puts outside the teacher's top %d is "
            "scored as one lump. Set teacher.top_k=0 for the exact loss",
            config.teacher.top_k,
        )

    student = find_pretrained(config.model.path, config.model.revision, "model.path")
    teacher = None
    if config.teacher.path is not None:
        teacher = find_pretrained(config.teacher.path, config.teacher.revision, "teacher.path")
    models = {"model": student} | ({"teacher": teacher} if teacher else {})
    specs = {role: model.spec for role, model in models.items()}
    check_layout(launched_world_size(), parallel.tp, parallel.pp, parallel.virtual_stages, specs)
    chunks = parallel.pp * parallel.virtual_stages
    stages = split_layers(student.spec, chunks, parallel.first_stage_layers, parallel.last_stage_layers)
    rows = min(spec.vocab for spec in specs.values())

    form = _text_format(config, student, teacher)
    named = [split for split in splits if getattr(config.data, split) is not None]
    datasets = {split: load_dataset(config, split, form, rows) for split in named}
    for model in models.values():
        _check_lengths(model, datasets)
    return Inputs(config, device, student, teacher, stages, rows, form, datasets)
