"""A teacher of any architecture, run by transformers. Each rank that scores holds the whole model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.checkpoint.hf.accounting import ignored_tensor_error
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.names import BUFFER_NAMES
from stillhouse.core.checkpoint.hf.peft_format import is_adapter
from stillhouse.core.checkpoint.hf.pretrained import read_generation_config, stated_stop_ids
from stillhouse.core.checkpoint.hf.quantizers import stated_quantization
from stillhouse.core.checkpoint.index import is_checkpoint
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import TeacherConfig
from stillhouse.core.model.memory.quantize import import_quantizer
from stillhouse.core.teacher.data_parallel import ModelFiles, ScoreOptions, SequenceScorer
from stillhouse.core.teacher.hf_head import HFForward, choose_head
from stillhouse.core.teacher.live import SampleScores, split_rows
from stillhouse.core.teacher.view import SequenceScores, TeacherSequence
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log
from stillhouse.kernels.head.divergence import EMPTY_LOGPROB, LOG_ZERO
from stillhouse.kernels.head.topk import TopK, find_topk_with_labels
from stillhouse.kernels.head.vocabulary import VocabShard, cut_into_chunks, select_passes
from stillhouse.kernels.matmul import linear

LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
MAX_PADDING_SHARE = 1 / 16  # of a full batch's tokens. More padding would cost more than another batch does
BIAS_COLUMNS = 8  # a folded bias takes one, and the others keep rows aligned for the matmul


@dataclass(frozen=True)
class HFModel(ModelFiles):
    """A model that transformers will run. Only its small files have been read."""

    name: str
    settings: Any  # config.json, as transformers reads it
    max_length: int | None  # the length that it was made for, if it states one
    trust_remote_code: bool

    def weights(self) -> Tensors:
        return self.folder.tensors()


@contextmanager
def _naming_model(name: str) -> Iterator[None]:
    """Turns a failure in the block into a message that names the model."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers and a model's own code can raise anything
        raise UserError(f"teacher.path: transformers cannot run {name}: {first_line(error)}") from error


def _model_class(settings: Any) -> Any:
    """Returns the class that predicts tokens with this model, or None if transformers has none."""
    import transformers

    own_classes = getattr(settings, "auto_map", None) or {}
    if type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_classes:
        return transformers.AutoModelForCausalLM
    if type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None


def open_hf_model(teacher: TeacherConfig) -> HFModel:
    from transformers import CONFIG_MAPPING, AutoConfig

    assert teacher.path is not None
    name = teacher.path
    folder = find_folder(name, teacher.revision, "teacher.path")
    if is_adapter(folder) or is_checkpoint(folder.path):
        raise UserError(
            f"teacher.path: {name} is an adapter or a checkpoint, and the transformers engine needs a whole "
            "Hugging Face model. Merge or convert it first"
        )
    config = read_json(folder.path / "config.json")
    if teacher.trust_remote_code:
        folder.download("*.py")
    elif "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING:
        raise UserError(f"{name} comes with code of its own. Read it, then set teacher.trust_remote_code=true")

    with _naming_model(name):
        settings = AutoConfig.from_pretrained(folder.path, trust_remote_code=teacher.trust_remote_code)
        text = settings.get_text_config(decoder=True)
        vocab = text.vocab_size
    if settings.is_encoder_decoder or _model_class(settings) is None:
        raise UserError(f"teacher.path: {name} is a {settings.model_type}, which is no causal language model")
    stop_ids = stated_stop_ids(read_generation_config(folder), getattr(text, "eos_token_id", None))
    lengths = (getattr(text, key, None) for key in LENGTH_KEYS)
    max_length = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    return HFModel(folder, config, vocab, stop_ids, name, settings, max_length, teacher.trust_remote_code)


def _project(module: torch.nn.Linear, x: Tensor) -> Tensor:
    """Runs a plain projection with Stillhouse's matmul, which on some processors is twice as fast."""
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return linear(rows, module.weight, module.bias).view(*x.shape[:-1], len(module.weight))


def _is_in_a_layer(model: Any, name: str) -> bool:
    """Returns whether a stored name lies in a part of the language model. A further layer or head does not."""
    from transformers import PreTrainedModel

    modules = dict(model.named_modules())
    parent = name
    while parent not in modules:
        parent = parent.rpartition(".")[0]
    module = modules[parent]
    is_running = module is model.get_output_embeddings() or module in set(model.get_decoder().modules())
    return is_running and not isinstance(module, PreTrainedModel | torch.nn.ModuleList)


def _load_model(source: HFModel, device: torch.device, dtype: torch.dtype) -> Any:
    # transformers' usual attention, PyTorch's, leaves a soft cap out with no word.
    caps_attention = getattr(source.settings.get_text_config(decoder=True), "attn_logit_softcapping", None)
    quantization = stated_quantization(source.config)
    if quantization.get("quant_method") == "bitsandbytes":
        import_quantizer()  # before transformers does, so that it fetches no kernel
    model, report = _model_class(source.settings).from_pretrained(
        source.folder.path,
        dtype=dtype,
        attn_implementation="eager" if caps_attention else None,
        trust_remote_code=source.trust_remote_code,
        device_map={"": device} if quantization else None,  # a quantized model may refuse to be moved
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers has filled them with random values
        missing = min(report["missing_keys"])
        raise UserError(f"teacher.path: {source.name} has no tensor {missing}, which its config.json calls for")
    for name in sorted(report["unexpected_keys"]):
        if not BUFFER_NAMES.search(name) and _is_in_a_layer(model, name):
            raise ignored_tensor_error("teacher.path", source.name, name)
    model.eval().requires_grad_(False)
    if quantization:  # its projections have forward passes of their own
        return model
    for module in model.modules():
        if device.type == "cpu" and type(module) is torch.nn.Linear:
            module.forward = partial(_project, module)  # type: ignore[method-assign]
    return model.to(device)


def _depends_on_batch_length(settings: Any) -> bool:
    """Returns whether the rope chooses its frequencies by the longest sequence in a batch."""
    rope = str(getattr(settings.get_text_config(decoder=True), "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope


def _topk_of_logits(logits: Tensor, labels: Tensor, options: ScoreOptions) -> SampleScores:
    logprobs = (logits.float() / options.temperature).log_softmax(1)  # [rows, V]
    label_logprobs = logprobs.gather(1, labels[:, None])[:, 0].clamp_min(EMPTY_LOGPROB)
    values, ids = logprobs.topk(min(options.top_k, logprobs.shape[1]))
    tail_logprob = logprobs.scatter_(1, ids, -torch.inf).logsumexp(1).clamp_min(LOG_ZERO)
    spare = (0, options.top_k - ids.shape[1])
    ids = F.pad(ids.masked_fill(values.isneginf(), -1), spare, value=-1)  # a model may forbid tokens
    return SequenceScores(TopK(ids, F.pad(values, spare, value=-torch.inf), tail_logprob), label_logprobs).by_name()


def _has_position_table(model: Any, length: int | None) -> bool:
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    others = [table for table in tables if table is not model.get_input_embeddings()]
    # Some tables have two rows more than positions.
    return length is not None and any(0 <= table.num_embeddings - length <= 2 for table in others)


class HFScorer(SequenceScorer):
    """Loads and runs a transformers model. Sequences of like length share a batch, padded on the right.

    Args:
        source: The model's files.
        options: What the run wants of it.
        device, dtype: Where it runs, and in what precision.
        micro_batch_tokens: The most in a batch, with padding. 0 gives each sequence its own.
    """

    def __init__(
        self, source: HFModel, options: ScoreOptions, device: torch.device, dtype: torch.dtype, micro_batch_tokens: int
    ) -> None:
        self.name = source.name
        self.options = options
        self.device = device
        self.dtype = dtype
        source.weights()
        with _naming_model(source.name), torch.no_grad():
            model = _load_model(source, device, dtype)
            self.forward = HFForward(model, options.vocab_rows)
            # Quantized kernels round about as coarsely as bf16, and LLM.int8() differently in each batch.
            precision = torch.bfloat16 if stated_quantization(source.config) else dtype
            self.choice = choose_head(self.forward, device, precision, source.name)
        description = f"{model.num_parameters():,} parameters; {self.choice.describe()}"
        log.info("teacher: %s (%s, by transformers), %s", source.name, type(model).__name__, description)

        runs_alone = not self.choice.has_states or _depends_on_batch_length(source.settings)
        self.batch_tokens = 0 if runs_alone else micro_batch_tokens
        self.max_length = source.max_length if _has_position_table(model, source.max_length) else None

    @cached_property
    def head(self) -> VocabShard | None:  # type: ignore[override]
        """It is made only when asked for, since folding a bias in copies the weight."""
        vocab = self.choice.vocab
        if vocab is None:
            return None
        weight = vocab.weight
        if vocab.bias is not None:
            weight = torch.cat([weight, F.pad(vocab.bias[:, None], (0, BIAS_COLUMNS - 1))], 1)
        return VocabShard(weight.to(self.dtype), 0, vocab.total, softcap=vocab.softcap)

    def _states(self, hidden: Tensor) -> Tensor:
        """Returns the states that `head` reads, with the scale and the bias folded in."""
        vocab = self.choice.vocab
        assert vocab is not None
        if vocab.bias is not None:
            hidden = F.pad(hidden, (0, BIAS_COLUMNS), value=1)
        return (hidden * vocab.logit_scale).to(self.dtype)

    def _batches(self, sequences: Sequence[TeacherSequence]) -> list[list[int]]:
        """Returns the indices of each batch's sequences, the longest first."""
        lengths = [len(sequence.ids) for sequence in sequences]
        batches: list[list[int]] = []
        width = 0  # of the last batch
        padding = 0
        for index in sorted(range(len(sequences)), key=lambda index: -lengths[index]):
            padding += width - lengths[index]
            has_room = bool(batches) and (len(batches[-1]) + 1) * width <= self.batch_tokens
            if has_room and padding <= MAX_PADDING_SHARE * self.batch_tokens:
                batches[-1].append(index)
            else:
                batches.append([index])
                width = lengths[index]
                padding = 0
        return batches

    def _top_k(self, rows: Tensor, labels: Tensor) -> SampleScores:
        """Returns the top-k of `rows`, which are hidden states or, for a model that gives none, logits."""
        options = self.options
        if self.choice.vocab is not None:
            passes = select_passes("auto", rows)
            found = find_topk_with_labels(rows, self.choice.vocab, options.top_k, options.temperature, passes, labels)
            return SequenceScores(*found).by_name()
        chunks = []
        for chunk in cut_into_chunks(slice(0, len(rows)), self.device):
            logits = self.forward.logits_of(rows[chunk]) if self.choice.has_states else rows[chunk]
            chunks.append(_topk_of_logits(logits, labels[chunk], options))
        return {name: torch.cat([scores[name] for scores in chunks]) for name in chunks[0]}

    def _score_batch(self, batch: list[TeacherSequence], with_states: bool) -> list[SequenceScores]:
        ids = np.zeros((len(batch), len(batch[0].ids)), np.int64)
        labels = []
        places = []  # among the batch's tokens, of the one before each target
        for row, sequence in enumerate(batch):
            ids[row, : len(sequence.ids)] = sequence.ids
            labels.append(sequence.labels[sequence.targets])
            places.append(row * ids.shape[1] + sequence.targets - 1)

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(self.device, torch.long)

        run = self.forward.head_input if self.choice.has_states else self.forward.logits
        outputs = run(on_device(ids))  # [batch, length, hidden or V]
        assert outputs is not None
        rows = outputs.flatten(0, 1)[on_device(np.concatenate(places))]
        del outputs
        scores = self._top_k(rows, on_device(np.concatenate(labels))) if self.options.top_k else {}
        if with_states or not self.options.top_k:
            scores["hidden"] = self._states(rows)
        return [SequenceScores.of(own) for own in split_rows(scores, list(map(len, labels)))]

    @torch.no_grad()
    def score(self, sequences: Sequence[TeacherSequence], with_states: bool = False) -> list[SequenceScores]:
        if any(sequence.images for sequence in sequences):
            raise UserError(f"{self.name} runs through transformers, where a teacher is shown no images")
        scores: dict[int, SequenceScores] = {}
        for indices in self._batches(sequences):
            with _naming_model(self.name):
                batch_scores = self._score_batch([sequences[index] for index in indices], with_states)
            scores.update(zip(indices, batch_scores, strict=True))
        return [scores[index] for index in range(len(sequences))]
