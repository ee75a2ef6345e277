"""The model that is trained, with its tokenizer: as the config describes it, and as an export does."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stillhouse.core.checkpoint.adapters import ADAPTER_CONFIG
from stillhouse.core.checkpoint.folders import Folder, find_folder
from stillhouse.core.checkpoint.models import open_model, random_model, with_lora
from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.vocabulary import with_vocabulary
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import changed_keys
from stillhouse.core.data.images import PROCESSOR_FILES
from stillhouse.core.data.tokenizer import TextFormat, byte_tokenizer, load_tokenizer
from stillhouse.core.errors import UserError
from stillhouse.core.files import write_json
from stillhouse.core.logs import log
from stillhouse.core.model.spec import Dropout, ModelSpec

VISION_KEYS = (
    "model.freeze.visual_encoder", "model.freeze.visual_aligner", "model.visual_activation_offloading",
    "optim.visual_lr",
)  # fmt: skip


def tokenizer_in(folder: Folder | None, config: Config) -> Any:
    if folder is not None and config.model.trust_remote_code:
        folder.download("*.py")
    return folder and load_tokenizer(folder.path, config.model.trust_remote_code)


def _own_tokenizer(config: Config, model: Pretrained) -> Any:
    name = config.model.tokenizer
    if name == "bytes" or (name is None and model.folder is None):
        return byte_tokenizer()
    tokenizer = tokenizer_in(model.folder if name is None else find_folder(name, None, "model.tokenizer"), config)
    if tokenizer is None and (name or config.model.add_tokens or config.model.pad_token):
        raise UserError(f"{'model.tokenizer' if name else 'model.path'}: {name or model.name} holds no tokenizer")
    return tokenizer


def _with_settings(model: Pretrained, **settings: Any) -> Pretrained:
    text = model.config.get("text_config")
    return replace(model, config=model.config | ({"text_config": text | settings} if text else settings))


def _check_parts(config: Config, spec: ModelSpec) -> None:
    """Refuses settings for parts that the model does not have."""
    changed, recomputed = changed_keys(config), [f"model.recompute={part}" for part in config.model.recompute]
    needs = {
        "a vision encoder": (spec.vision, (*VISION_KEYS, "model.recompute=visual")),
        "experts": (spec.experts, ("loss.router_z_weight", "loss.router_balance_weight", "model.recompute=dispatch")),
    }
    for what, (present, keys) in needs.items():
        for key in keys:
            if not present and key in (*changed, *recomputed):
                log.warning("%s has no effect: %s is not trained with %s", key, config.model.path, what)


def open_student(config: Config) -> tuple[Pretrained, Any]:
    settings, is_random = config.model, config.model.init == "random"
    if is_random:
        model = random_model(settings.path, settings.revision, "model.path", settings.config, config.run.seed)
    else:
        model = open_model(settings.path, settings.revision, "model.path", settings.lora.dropout)
    tokenizer = _own_tokenizer(config, model)
    if settings.add_tokens:
        tokenizer.add_tokens(list(settings.add_tokens))
    if settings.pad_token:
        tokenizer.add_special_tokens({"pad_token": settings.pad_token})

    rows = 0 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
    if is_random and (settings.tokenizer or model.folder is None or rows > model.spec.vocab):
        wanted = rows if settings.tokenizer and not {"vocab", "vocab_size"} & set(settings.config) else model.spec.vocab
        ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        changes = settings.config | ids | {"pad_token_id": None, "vocab": max(rows, wanted)}
        model = replace(
            random_model(settings.path, settings.revision, "model.path", changes, config.run.seed), generation_config={}
        )
    elif (settings.add_tokens or settings.pad_token) and rows > model.spec.vocab:
        if model.spec.adapters or settings.lora.rank or settings.lora.path:
            raise UserError(
                "New tokens need new embedding rows, which LoRA does not train. Add them in a run without it"
            )
        log.info("The embeddings grow from %d to %d rows", model.spec.vocab, rows)
        model = with_vocabulary(model, rows)
    if settings.pad_token:
        model = _with_settings(model, pad_token_id=tokenizer.pad_token_id)

    model = with_lora(
        replace(model, spec=replace(model.spec, dropout=Dropout(**asdict(settings.dropout)))),
        settings.lora,
        config.run.seed,
    )
    if is_random and model.spec.adapters:
        log.warning("This adapter's base is random and is not saved, so its export will be of no use")
    _check_parts(config, model.spec)
    return model, tokenizer


def describe_student(student: Pretrained, form: TextFormat, folder: Path) -> None:
    """Writes its config and tokenizer, set to stop where training taught it to."""
    tokenizer, end, generation = form.tokenizer, form.end_of_turn_id, dict(student.generation_config)
    if end is not None and end not in student.stop_ids:
        # The old stop token still ends plain text.
        generation["eos_token_id"] = [end, *student.stop_ids]
        generation.pop("_from_model_config", None)
        if end == tokenizer.eos_token_id:
            student = _with_settings(student, eos_token_id=end)
    write_json(
        folder / (ADAPTER_CONFIG if student.adapter_config else "config.json"), student.adapter_config or student.config
    )
    if generation:
        write_json(folder / "generation_config.json", generation)
    for name in PROCESSOR_FILES:
        if student.folder is not None and (student.folder.path / name).is_file():
            shutil.copyfile(student.folder.path / name, folder / name)
    if tokenizer is not None:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as a plain exception
            raise OSError(str(error)) from error
