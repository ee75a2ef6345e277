"""Opens the student and its tokenizer, as the config describes them, and warns of settings that cannot work on it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from stillhouse.core.build.adapter import with_adapter
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.models import has_weights, open_model, random_model
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.surgery import with_vision, with_vocabulary
from stillhouse.core.checkpoint.hf.tokenizer_files import TokenizerFiles
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import changed_keys
from stillhouse.core.data.tokens.tokenizer import byte_tokenizer, load_tokenizer
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.families.named_sizes import with_config_changes
from stillhouse.core.model.spec import Dropout, ModelSpec, has_selection_bias
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

VISION_KEYS = (
    "model.freeze.visual_encoder", "model.freeze.visual_aligner", "model.visual_activation_offloading",
    "optim.visual_lr", "model.recompute=visual",
)  # fmt: skip
EXPERT_KEYS = ("loss.router_z_weight", "loss.router_balance_weight", "model.recompute=dispatch")


class Student(NamedTuple):
    """The student, as its small files describe it."""

    model: Pretrained
    tokenizer: Any  # None if the model has none
    tokenizer_files: TokenizerFiles | None


def _student_tokenizer(config: Config, model: Pretrained) -> tuple[Any, TokenizerFiles | None]:
    """Returns the tokenizer with the tokens that the config adds, and its files without them."""
    settings = config.model
    name = settings.tokenizer
    folder = model.folder
    if name is not None:
        folder = None if name == "bytes" else find_folder(name, None, "model.tokenizer")
    if folder is not None and settings.trust_remote_code:
        folder.download("*.py")
    tokenizer = byte_tokenizer() if folder is None else load_tokenizer(folder.path, settings.trust_remote_code)
    if tokenizer is None:
        if name or settings.add_tokens or settings.pad_token:
            raise UserError(f"{'model.tokenizer' if name else 'model.path'}: {name or model.name} holds no tokenizer")
        return None, None
    files = TokenizerFiles(tokenizer, folder.path if folder else None)
    if settings.add_tokens:
        tokenizer.add_tokens(list(settings.add_tokens))
    if settings.pad_token:
        tokenizer.add_special_tokens({"pad_token": settings.pad_token})
    return tokenizer, files


def with_config_entries(model: Pretrained, **entries: Any) -> Pretrained:
    """Returns `model` with further config entries. A multimodal model keeps them under `text_config`."""
    text_config = model.config.get("text_config")
    if text_config:
        return replace(model, config=model.config | {"text_config": text_config | entries})
    return replace(model, config=model.config | entries)


def _random_model_for(tokenizer: Any, tokenizer_rows: int, model: Pretrained, config: Config) -> Pretrained:
    """Returns `model` made again, with the tokenizer's vocabulary and special tokens."""
    settings = config.model
    sets_vocab = "vocab" in settings.config or "vocab_size" in settings.config
    follows_tokenizer = settings.tokenizer and not sets_vocab
    changes = settings.config | {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,  # or that row of the embedding would never train
        "vocab": tokenizer_rows if follows_tokenizer else max(tokenizer_rows, model.spec.vocab),
    }
    remade = random_model(settings.path, settings.revision, "model.path", changes, config.run.seed, settings.family)
    return replace(remade, generation_config={})


def _fit_to_tokenizer(model: Pretrained, tokenizer: Any, config: Config) -> Pretrained:
    settings = config.model
    tokenizer_rows = 0 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
    lacks_rows = tokenizer_rows > model.spec.vocab
    if settings.init == "random" and (settings.tokenizer or model.folder is None or lacks_rows):
        model = _random_model_for(tokenizer, tokenizer_rows, model, config)
    elif (settings.add_tokens or settings.pad_token) and lacks_rows:
        log.info("The embeddings grow from %d to %d rows", model.spec.vocab, tokenizer_rows)
        model = with_vocabulary(model, tokenizer_rows)
    if settings.pad_token:
        model = with_config_entries(model, pad_token_id=tokenizer.pad_token_id)
    return model


def _warn_without_effect(config: Config, keys: Sequence[str], reason: str) -> None:
    given = {*changed_keys(config), *(f"model.recompute={part}" for part in config.model.recompute)}
    for key in keys:
        if key in given:
            log.warning("%s has no effect: %s", key, reason)


def warn_about_unused_vision(config: Config, spec: ModelSpec) -> None:
    """Warns about settings for a vision encoder, once the data has turned out to have no images."""
    if spec.leaves_out_vision:
        _warn_without_effect(config, VISION_KEYS, "the data has no images, so no vision encoder is built")


def _warn_about_missing_parts(config: Config, spec: ModelSpec) -> None:
    """Warns about settings for parts that the model does not have."""
    lacks = f"{config.model.path} is not trained with"
    if not spec.with_vision().vision:
        _warn_without_effect(config, VISION_KEYS, f"{lacks} a vision encoder")
    if not spec.experts:
        _warn_without_effect(config, EXPERT_KEYS, f"{lacks} experts")
    if not has_selection_bias(spec.expert_specs.values()):
        _warn_without_effect(config, ["loss.router_bias_rate"], f"{lacks} a router that has a selection bias")


def open_student(config: Config, for_images: bool = True) -> Student:
    """Opens the student, and reads no weight. With `for_images`, the model has its optional vision encoder."""
    settings = config.model
    if settings.init == "random":
        seed = config.run.seed
        model = random_model(settings.path, settings.revision, "model.path", settings.config, seed, settings.family)
    else:
        model = open_model(settings.path, settings.revision, "model.path", settings.lora.dropout, settings.family)
    if for_images:
        model = with_vision(model)
    tokenizer, tokenizer_files = _student_tokenizer(config, model)
    stored_rows = model.spec.vocab
    model = _fit_to_tokenizer(model, tokenizer, config)
    new_rows = range(0) if settings.init == "random" else range(stored_rows, model.spec.vocab)
    model = replace(model, spec=replace(model.spec, dropout=Dropout(**asdict(settings.dropout))))
    model = with_adapter(model, tokenizer, config, new_rows)
    if settings.init == "random" and model.spec.adapters:
        log.warning("This adapter's base is random and is not saved, so its export will be of no use")
    _warn_about_missing_parts(config, model.spec)
    return Student(model, tokenizer, tokenizer_files)


def with_stored_weights(config: Config) -> Config:
    """Returns the config for a command that only runs a model, where stored weights override `init: random`."""
    settings = config.model
    # An adapter may well have been trained on the random base.
    if settings.init != "random" or settings.lora.path:
        return config
    if not has_weights(settings.path, settings.revision, "model.path"):
        return config
    stored = open_model(settings.path, settings.revision, "model.path", family=settings.family)

    def spec_of(changes: dict[str, Any]) -> ModelSpec:
        return read_spec(with_config_changes(stored.config, changes), settings.path, settings.family)

    for name, value in settings.config.items():
        if name not in ("vocab", "vocab_size") and spec_of({name: value}) != spec_of({}):
            raise UserError(
                f"model.init is random, but {settings.path} holds trained weights, and model.config.{name}={value} "
                "does not fit them. Use a config with model.init=pretrained and no model.config"
            )
    log.info("Using the weights in %s. model.init=random applies only to training", settings.path)
    return replace(config, model=replace(settings, init="pretrained", config={}))
