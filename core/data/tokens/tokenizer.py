"""Loads the tokenizer in a model's folder, and compares a teacher's with the student's.

transformers 5 takes only the vocabulary and the merges from `tokenizer.json`. The rest it rebuilds from the class that
the folder declares, so a rule of the file's own, such as SmolLM2's for digits, is lost. Which rules are lost depends
on the version. Here the file is used as it is.
"""

import inspect
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log

TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
TEKKEN_FILE = "tekken.json"  # Mistral's own format
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "vocab.txt")
SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
# In transformers 4, for which most published files were written, these classes added BOS and EOS as `add_bos_token`
# and `add_eos_token` said, whatever `tokenizer.json` did. The other classes ignored both keys.
CLASSES_WITH_BOS_SETTING = (
    "LlamaTokenizer",
    "CodeLlamaTokenizer",
    "GemmaTokenizer",
    "CohereTokenizer",
    "GPTNeoXTokenizer",
)


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def declared_class(folder: Path) -> str | None:
    """Returns the tokenizer class that the folder's files name, or else that of its model type, without `Fast`."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    name = _read_if_present(folder / SETTINGS_FILE).get("tokenizer_class")
    if name is None:
        model_config = _read_if_present(folder / "config.json")
        name = model_config.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(model_config.get("model_type", ""))
    return name.removesuffix("Fast") if name else None


def _name_usual_special_tokens(tokenizer: Any, class_name: str, settings: dict[str, Any]) -> None:
    """Takes the names of special tokens from the class, for files such as GPT-2's that omit them. It adds no token."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    unnamed = [name for name in SPECIAL_TOKEN_NAMES if name not in settings and getattr(tokenizer, name) is None]
    tokenizer_class = tokenizer_class_from_name(class_name) if unnamed else None
    if tokenizer_class is None:
        return
    parameters = inspect.signature(tokenizer_class.__init__).parameters
    for name in unnamed:
        token = parameters[name].default if name in parameters else None
        if isinstance(token, str) and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            tokenizer.add_special_tokens({name: token})


def _load_as_written(folder: Path, settings: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    class_name = declared_class(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if class_name is not None:
        _name_usual_special_tokens(tokenizer, class_name, settings)
    if class_name in CLASSES_WITH_BOS_SETTING and settings.get("add_bos_token") is not None:
        tokenizer.add_bos_token = settings["add_bos_token"]
        tokenizer.add_eos_token = settings.get("add_eos_token", False)
    return tokenizer


def load_by_class(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # Where mistral-common is installed, transformers would hand the folder to it, and it has no chat template.
    options = {"mistral_format": False} if (folder / TEKKEN_FILE).is_file() else {}
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)


def _load(folder: Path, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    has_tokenizer_file = (folder / TOKENIZER_FILE).is_file()
    if "auto_map" in settings:
        tokenizer = load_by_class(folder, trust_remote_code)
        runs_its_code = not type(tokenizer).__module__.startswith("transformers.")
        if runs_its_code or not has_tokenizer_file:
            return tokenizer
    if has_tokenizer_file:
        return _load_as_written(folder, settings)
    if any((folder / name).is_file() for name in VOCABULARY_FILES):  # only the class knows the rules for those
        return load_by_class(folder, trust_remote_code)
    if not (folder / TEKKEN_FILE).is_file():
        return None
    # Mistral's own format has Llama's special tokens and, as in mistral-common, a BOS before each sample.
    tokenizer = _load_as_written(folder, settings)
    _name_usual_special_tokens(tokenizer, "LlamaTokenizer", settings)
    tokenizer.add_bos_token = settings.get("add_bos_token", True)
    return tokenizer


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Returns the tokenizer in a model's folder, or None if it has none. transformers would make up an empty one."""
    settings = _read_if_present(folder / SETTINGS_FILE)
    try:
        tokenizer = _load(folder, settings, trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain exceptions
        if "auto_map" in settings and not trust_remote_code:
            raise UserError(
                f"The tokenizer in {folder} comes with code of its own. Read it, then set model.trust_remote_code=true"
            ) from error
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error

    # A vision model's processor has a template of its own, which knows about images.
    processor_template = _read_if_present(folder / PROCESSOR_TEMPLATE_FILE).get("chat_template")
    if tokenizer is not None and processor_template:
        tokenizer.chat_template = processor_template
    return tokenizer


def pipeline_steps(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yields the steps of a normalizer, a pre-tokenizer or a decoder in a `tokenizer.json`."""
    if component is None:
        return
    if component["type"] != "Sequence":
        yield component
    for key in ("normalizers", "pretokenizers", "decoders"):
        for step in component.get(key, ()):
            yield from pipeline_steps(step)


def byte_tokenizer() -> Any:
    """Returns a tokenizer with a token for each byte, so that a model can start from nothing."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    bos = "<|bos|>"
    eos = "<|eos|>"
    tokens = [bos, eos, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, vocab[bos])])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)


def check_same_vocabulary(student: Any, teacher: Any, new_ids: Container[int]) -> None:
    """Refuses two tokenizers in which a token or an id means two things.

    Tokens that only one has are allowed. The teacher is shown the text of the student's `new_ids`, and of no others.
    """
    if student is None or teacher is None:
        lacking = "model" if teacher else "teacher"
        log.warning("The %s has no tokenizer, so the vocabularies cannot be compared", lacking)
        return
    student_vocab = student.get_vocab()
    teacher_vocab = teacher.get_vocab()
    conflict = first_conflict(student_vocab, teacher_vocab)
    if conflict is not None:
        raise UserError(
            f"The teacher has another vocabulary: {conflict}. "
            "Set teacher.align=bytes to map it, or choose a teacher with the same tokenizer"
        )
    unshared = sorted(
        token for token in student_vocab.keys() ^ teacher_vocab if student_vocab.get(token, -1) not in new_ids
    )
    if unshared:
        log.warning("%d tokens are known to only one of student and teacher, such as %r", len(unshared), unshared[0])


def first_conflict(student_vocab: dict[str, int], teacher_vocab: dict[str, int]) -> str | None:
    teacher_tokens = {index: token for token, index in teacher_vocab.items()}
    for token, index in sorted(student_vocab.items(), key=lambda item: item[1]):
        if token in teacher_vocab and teacher_vocab[token] != index:
            return f"{token!r} is id {index} for the student and id {teacher_vocab[token]} for the teacher"
        if index in teacher_tokens and teacher_tokens[index] != token:
            return f"id {index} is {token!r} for the student and {teacher_tokens[index]!r} for the teacher"
    return None


def token_id(token: Any, tokenizer: Any, key: str) -> int:
    """Reads an entry of the config's `key`: an id, a token as the vocabulary spells it, or a token's text."""
    if type(token) is int:
        return token
    ids: list[int] = []
    if tokenizer is not None:
        vocabulary = tokenizer.get_vocab()
        text = str(token)
        ids = [vocabulary[text]] if text in vocabulary else tokenizer.encode(text, add_special_tokens=False)
    if len(ids) != 1:
        raise UserError(f"{key}: {token!r} is not one token. Give a token's id or its text")
    return ids[0]
