"""Decides what the student's adapter reaches: the routed experts, and the rows of tokens that its base never saw."""

from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from stillhouse.core.build.kind import RunKind
from stillhouse.core.checkpoint.hf.adapters import expert_stacks
from stillhouse.core.checkpoint.hf.models import with_lora
from stillhouse.core.checkpoint.hf.peft_format import ADAPTER_CONFIG, PeftConfig, adapts_experts, trained_tokens
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.token_rows import (
    count_duplicate_rows,
    is_frozen_in_head,
    trains_whole,
    with_token_rows,
)
from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import as_list
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.data.tokens.tokenizer import token_id
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log
from stillhouse.parallel.lora import TOKEN_ROWS


def with_lora_keys(config: Config, **keys: Any) -> Config:
    return replace(config, model=replace(config.model, lora=replace(config.model.lora, **keys)))


def reach_of(peft_config: PeftConfig) -> dict[str, Any]:
    """Returns the values of `model.lora.experts` and `model.lora.tokens` that describe an adapter."""
    return {"experts": adapts_experts(peft_config), "tokens": trained_tokens(peft_config)}


def _with_lora(model: Pretrained, config: Config) -> Pretrained:
    lora = config.model.lora
    adapted = with_lora(model, lora, config.run.seed)
    is_default = lora.experts is None and not adapted.has_stored_adapter
    if config.rollout.url is None or not is_default or not adapted.spec.adapters.keys() & expert_stacks(model.spec):
        return adapted
    log.warning(
        "The routed experts get no adapter, since vLLM loads PEFT's form of those for only some families. "
        "If your server does, set model.lora.experts=true"
    )
    return with_lora(model, replace(lora, experts=False), config.run.seed)


def _check_holds_new_rows(spec: ModelSpec, new_rows: Collection[int]) -> None:
    """Refuses an adapter that would not hold a row which its base lacks, and so would load with other values."""
    for module in spec.vocabulary_modules:
        source = spec.head_rows_module if module == spec.names.head else module
        holds_rows = set(new_rows) <= set(spec.token_rows.get(source or module, ()))
        if any(row >= spec.vocab for row in new_rows) or not (holds_rows or trains_whole(spec, module)):
            raise UserError(
                f"New tokens need new rows of {module}, which this adapter cannot hold beside what it has for that "
                "module. Take the embedding and the head out of model.lora.targets, or merge a stored adapter first"
            )


def with_adapter(model: Pretrained, tokenizer: Any, config: Config, new_rows: range) -> Pretrained:
    """Returns the student with what `model.lora` asks for. `new_rows` are those by which its vocabulary has grown."""
    model = _with_lora(model, config)
    if not model.spec.adapters:
        return model
    tokens = config.model.lora.tokens
    if tokens is None:
        ids = [tokenizer.convert_tokens_to_ids(token) for token in config.model.add_tokens]
    else:
        ids = [token_id(token, tokenizer, "model.lora.tokens") for token in as_list(tokens)]
    if outside := [token for token in ids if not 0 <= token < max(model.spec.vocab, new_rows.stop)]:
        raise UserError(
            f"model.lora.tokens: the model has no token {outside[0]}. Its ids end at {model.spec.vocab - 1}"
        )
    # A stored adapter keeps its own choice of modules for the tokens that it has.
    model = with_token_rows(model, {*ids, *new_rows}.difference(trained_tokens(model.adapter_config or {})))
    if tokens and not model.spec.token_rows:
        raise UserError(
            "model.lora.tokens cannot be trained beside the adapter on the head, which learns them. Unset it"
        )
    _check_holds_new_rows(model.spec, new_rows)
    return model


def with_end_token_row(config: Config, student: Pretrained, text_format: TextFormat, kind: RunKind) -> Config:
    """Returns `config` with the end token among `model.lora.tokens`, if the adapter could not otherwise learn to stop.

    A base model may never have seen its chat template's end token. A dry run checks only if that needs no download.
    """
    spec = student.spec
    token = text_format.eos_id if text_format.end_of_turn_id is None else text_format.end_of_turn_id
    if student.base is None or token is None or token >= spec.vocab or not is_frozen_in_head(spec, token):
        return config
    if kind.is_dry_run and not (student.base.folder and student.base.folder.has_weights_here):
        return config
    duplicates = 0
    with suppress(UserError) if kind.is_dry_run else nullcontext():  # a dry run does not depend on the weights
        duplicates = count_duplicate_rows(student, token)
    if not duplicates:
        return config
    spelling = text_format.tokenizer.convert_ids_to_tokens(token)
    trained = trained_tokens(student.adapter_config or {})
    is_served = config.rollout.url is not None  # vLLM loads no adapter with trained rows
    if config.model.lora.tokens is None and token not in trained and not (is_served or config.model.freeze.vocab):
        log.info("%s never learned the end token %r, so the adapter trains its rows", student.base.name, spelling)
        return with_lora_keys(config, tokens=[*trained, token])
    log.warning(
        "This adapter cannot learn to stop: in the frozen head of %s, the row of the end token %r is the same as those "
        "of %d other tokens, which the model never learned. A new run trains that row, unless it sets "
        "model.lora.tokens, model.freeze.vocab or rollout.url. 'model.lora.targets=[all-linear,%s]' also learns it",
        *(student.name, spelling, duplicates, spec.names.module_name(spec.names.head)),
    )
    return config


def with_unreached_parts(checkpoint: Checkpoint, student: Pretrained) -> Checkpoint:
    """Returns a checkpoint whose adapter has no experts or no token rows, with the student's starting ones."""
    path = checkpoint.folder / ADAPTER_CONFIG
    if student.adapter_config is None or student.has_stored_adapter or not path.is_file():
        return checkpoint
    saved = reach_of(read_json(path))
    spec = student.spec

    def is_unreached(name: str) -> bool:
        if name.endswith(TOKEN_ROWS):
            return not saved["tokens"]
        return spec.in_adapter(name) and spec.names.is_expert(name) and not saved["experts"]

    added = {name: tensor for name, tensor in student.weights().items() if is_unreached(name)}
    if added:
        log.warning(
            "The adapter in %s lacks %s and its like, which start anew. To continue it as it is, add %s to `lora`",
            *(checkpoint.folder, next(iter(added)), saved),
        )
    return replace(checkpoint, tensors=checkpoint.tensors | added)
