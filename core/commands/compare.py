"""`stillhouse compare`: measures several models against one teacher, on the same tokens.

Each model in turn is an engine's student. All rows are read with the teacher's tokenizer and chat template.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.fingerprints import check_ranks_agree
from stillhouse.core.build.inputs import Inputs, read_inputs
from stillhouse.core.build.mesh import connect, meet_ranks
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.gguf import find_gguf, is_gguf, unpacked_gguf
from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.checkpoint.hf.peft_format import is_adapter
from stillhouse.core.checkpoint.tensors import FilePiece, StoredTensor
from stillhouse.core.comparison.page import FIRST_LINES, render_page
from stillhouse.core.comparison.results import Comparison, ModelResult
from stillhouse.core.comparison.targets import compare_rows, compare_targets
from stillhouse.core.config.loading import Overrides, make_config
from stillhouse.core.config.schema import Config, LossConfig, TeacherConfig
from stillhouse.core.config.settings import as_list
from stillhouse.core.config.validation import changed_keys
from stillhouse.core.data.tokens.tokenizer import first_conflict, load_tokenizer
from stillhouse.core.evaluation.evaluator import answer_and_score
from stillhouse.core.model.layout import check_layout
from stillhouse.core.run.prompting import model_settings
from stillhouse.core.utils.device import select_device
from stillhouse.core.utils.errors import UserError, explain_failures, on_every_rank, on_main_rank
from stillhouse.core.utils.files import check_writable, write_lines, write_text
from stillhouse.core.utils.logging import log, log_to_console, markdown_table, only_warnings, silenced
from stillhouse.parallel.mesh import Mesh, launched_world_size

# The config keys that a comparison reads. One that ends in a dot stands for its section.
READ_KEYS = (
    "run.device", "run.precision", "run.seed", "model.max_seq_len", "model.family", "model.attention",
    "model.trust_remote_code", "teacher.family", "teacher.attention", "teacher.engine", "teacher.trust_remote_code",
    "teacher.parallel.", "train.micro_batch_tokens", "data.", "parallel.", "eval.metrics", "eval.max_samples",
    "eval.max_new_tokens", "eval.temperature", "eval.show_samples", "eval.bertscore_model", "rollout.top_p",
    "rollout.top_k", "rollout.stop_tokens", "rollout.max_batch", "rollout.cache_gib",
)  # fmt: skip
UNREAD_KEYS = ("data.train", "data.val", "data.test", "data.val_fraction", "data.shuffle")  # within those sections
SHOWN_PROMPTS = 4  # unless `eval.show_samples` is set
TEXT_PROMPT_TOKENS = 64  # unless `data.prompt_tokens` is set
FURTHEST_ROWS = 8
LIKELIEST_TOKENS = 5
PLAIN_TOKEN = re.compile("[!-~]+")


@dataclass(frozen=True)
class _Source:
    """A model as the user named it, and where it is read from."""

    name: str
    path: str  # a hub id or a folder, which for a GGUF file is temporary
    gguf: Path | None = None

    def size(self, stored: Sequence[StoredTensor]) -> int:
        """Returns the bytes of its weight files. An adapter cannot run without those of its base."""
        files = {piece.file for tensor in stored for piece in tensor.pieces if isinstance(piece, FilePiece)}
        return sum(file.stat().st_size for file in ([self.gguf] if self.gguf else files))


def _read_settings(data: Any, overrides: Overrides) -> Config:
    """Returns the settings that all models share. The two paths are filled in for each."""
    fixed = {"model.path": "none", "teacher.path": "none", "teacher.top_k": 0, "data.val": data}
    config = make_config(fixed, overrides)
    given = [key for key in changed_keys(config) if key not in fixed or attrgetter(key)(config) != fixed[key]]
    if unread := [key for key in given if not key.startswith(READ_KEYS) or key in UNREAD_KEYS]:
        raise UserError(f"A comparison does not read {', '.join(unread)}. Leave that out")
    if (most := config.data.max_samples) is None:
        return config
    # Set under `data`, it would limit only training data.
    sources = [{"path": source} if isinstance(source, str) else source for source in as_list(config.data.val)]
    limited = [{"max_samples": most} | source for source in sources]
    return replace(config, data=replace(config.data, val=limited, max_samples=None))


def _rows_file(page: Path) -> Path:
    return page.with_suffix(".rows.jsonl")


def _check_output(page: Path) -> None:
    """Refuses to replace anything but an earlier comparison."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output is a web page, so its name must end in .html, and {page} does not")
    is_ours = page.is_file() and page.read_bytes().startswith(FIRST_LINES.encode())
    for path in (page, _rows_file(page)):
        if path.exists() and not is_ours:
            raise UserError(f"{path} exists, and would be replaced. Remove it, or choose another --output")
    check_writable(page)


def _find(name: str, key: str, config: Config, mesh: Mesh, cleanup: ExitStack) -> _Source:
    if is_gguf(name):
        file = on_every_rank(mesh.host, partial(find_gguf, name, key))
        return _Source(name, str(cleanup.enter_context(unpacked_gguf(file, mesh.host))), file)
    settings = model_settings(name)
    path = settings.pop("model.path")
    on_every_rank(mesh.host, partial(find_folder, path, None, key))
    for setting, value in settings.items():
        if value != attrgetter(setting)(config):
            log.warning(
                "%s was trained with another %s, and all models get the same. You can pass its own", name, setting
            )
    return _Source(name, path)


def _with_teacher(config: Config, teacher: _Source) -> Config:
    """Returns the config in which any model reads its rows as the teacher does, and keeps their prompts."""
    folder = find_folder(teacher.path, None, "TEACHER")
    if is_adapter(folder):  # it may have its base's tokenizer
        folder = open_model(teacher.path, None, "TEACHER", family=config.teacher.family).folder or folder
    trusts_code = config.model.trust_remote_code or config.teacher.trust_remote_code
    if trusts_code:
        folder.download("*.py")
    tokenizer = str(folder.path) if load_tokenizer(folder.path, trusts_code) else None
    data = config.data
    if data.prompt_tokens is None and data.cut == "none":  # or plain text would leave no room for an answer
        data = replace(data, prompt_tokens=min(TEXT_PROMPT_TOKENS, config.model.max_seq_len // 2))
    return replace(
        config,
        model=replace(config.model, tokenizer=tokenizer, trust_remote_code=trusts_code),
        teacher=replace(config.teacher, path=teacher.path),
        data=data,
        eval=replace(config.eval, show_samples=config.eval.show_samples or SHOWN_PROMPTS),
    )


def _check_vocabulary(model: _Source, tokenizer: Any, of_teacher: Any) -> None:
    """Refuses a model for which an id means another token. Spaces and bytes are left out: GGUF respells those."""
    vocabs = [
        {token: index for token, index in each.get_vocab().items() if PLAIN_TOKEN.fullmatch(token)}
        for each in (tokenizer, of_teacher)
    ]
    if conflict := first_conflict(*vocabs):
        raise UserError(f"{model.name} has another vocabulary than the teacher, so there is no exact KL: {conflict}")


def _read_model(config: Config, model: _Source) -> Inputs:
    inputs = read_inputs(replace(config, model=replace(config.model, path=model.path)), ["val"], "eval")
    folder = inputs.student.folder
    if config.model.tokenizer and folder and (own := load_tokenizer(folder.path, config.model.trust_remote_code)):
        _check_vocabulary(model, own, inputs.text_format.tokenizer)
    return inputs


def _add_answers(result: ModelResult, engine: Engine) -> None:
    inputs = engine.inputs
    dataset = inputs.datasets["val"]
    sampler = engine.parts.sampler
    assert sampler is not None
    sample = partial(
        answer_and_score, dataset, sampler, inputs.generator, inputs.scoring, inputs.config, 0, engine.mesh
    )
    scored = engine.parts.memory_retry.run(sample)
    rows = np.searchsorted(dataset.row_starts, [sample for samples in scored.by_source for sample in samples])
    result.answers = dict(zip(rows.tolist(), scored.answers, strict=True))

    def add_metrics() -> None:
        for name, metric in inputs.scoring.by_answer(scored.answers, scored.scores).items():
            result.metrics[name] = metric.among(rows, len(dataset.row_starts) - 1)

    on_main_rank(engine.mesh.host, add_metrics)  # a text metric may load a model of its own


def _add_furthest_rows(result: ModelResult, engine: Engine) -> None:
    dataset = engine.inputs.datasets["val"]
    totals, counts = result.metrics["kl"].by_row.T
    scored = np.flatnonzero(counts)
    kls = np.nan_to_num(totals[scored] / counts[scored], nan=np.inf)
    rows = scored[np.argsort(-kls, kind="stable")][:FURTHEST_ROWS].tolist()
    row_of = {
        sample: row
        for row in rows
        for sample in range(*dataset.row_starts[row : row + 2])
        if dataset.target_counts[sample]
    }
    found = compare_targets(engine, dataset, list(row_of), min(LIKELIEST_TOKENS, engine.inputs.scored_rows))
    for (sample, row), by_target in zip(row_of.items(), found, strict=True):
        result.furthest.setdefault(row, {})[sample] = by_target


def _measure_model(source: _Source, inputs: Inputs, mesh: Mesh, samples_answers: bool) -> ModelResult:
    log.info("Measuring %s", source.name)
    weights = on_every_rank(mesh.host, partial(StartingWeights.of, inputs))
    result = ModelResult(source.name, source.size(inputs.student.stored()), inputs.config.run.seed)
    with only_warnings():
        engine = Engine.from_inputs(inputs, mesh, weights)
    with engine:
        if not all(teacher.gives_states for teacher in engine.parts.batches.teachers.values()):
            raise UserError("The teacher's head is no plain matmul, so there is no exact KL from it")
        result.metrics = compare_rows(engine, inputs.datasets["val"])
        _add_furthest_rows(result, engine)
        if samples_answers:
            _add_answers(result, engine)
    return result


def _measure_teacher(source: _Source, of_a_model: Inputs, mesh: Mesh, samples_answers: bool) -> ModelResult:
    """Returns the teacher's size and answers. To sample, it runs as a student, on the students' layout."""
    config = of_a_model.config
    (teacher,) = of_a_model.teachers
    assert teacher.model is not None
    result = ModelResult(source.name, source.size(teacher.model.stored()), config.run.seed)
    if not samples_answers:
        return result
    if teacher.native is None:
        log.warning("transformers runs the teacher, and the sampler cannot. So its own answers are left out")
        return result
    log.info("Sampling the teacher's answers")
    model = replace(config.model, path=source.path, family=config.teacher.family, attention=config.teacher.attention)
    alone = replace(config, model=model, teacher=TeacherConfig(), loss=LossConfig())
    with silenced():
        inputs = on_every_rank(mesh.host, partial(read_inputs, alone, ["val"], "eval"))
        engine = Engine.from_inputs(inputs, mesh, StartingWeights.of(inputs))
    with engine:
        _add_answers(result, engine)
    return result


def _write(comparison: Comparison, page: Path, tokenizer: Any, shown_prompts: int) -> dict[str, Any]:
    write_text(page, render_page(comparison, tokenizer, shown_prompts))
    write_lines(_rows_file(page), comparison.row_lines())
    log.info("%s", markdown_table(comparison.table()))
    log.info("Wrote %s and %s", page, _rows_file(page))
    return comparison.as_json()


@explain_failures()
def compare(
    teacher: str | Path,
    models: Sequence[str | Path],
    data: Any,
    output: str | Path = "compare.html",
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Measures each model against the teacher, writes the page and the rows' figures, and returns the summary.

    Args:
        teacher: A hub id, a GGUF file, or the folder of a model, an adapter or a run.
        models: A list of the same.
        data: Any data source, as `data.val` takes it.
        output: The page. Each row's figures go beside it, with the suffix `.rows.jsonl`.
        overrides: Further settings, as `load_config` takes them.
    """
    log_to_console()
    if isinstance(models, str | Path) or not models:
        raise UserError("models must be a list of at least one model")
    config = _read_settings(str(data) if isinstance(data, Path) else data, overrides)
    shown_prompts = SHOWN_PROMPTS if config.eval.show_samples is None else config.eval.show_samples
    samples_answers = bool(shown_prompts or config.eval.metrics)
    page = Path(output).expanduser()
    layout = config.parallel
    check_layout(launched_world_size(), layout.tp, layout.pp, layout.ep, layout.virtual_stages, {}, cp=layout.cp)

    with meet_ranks(config), connect(layout, select_device(config.run.device)) as mesh, ExitStack() as cleanup:
        on_main_rank(mesh.host, partial(_check_output, page))
        # Every model is checked before the first is measured.
        teacher_source = _find(str(teacher), "TEACHER", config, mesh, cleanup)
        sources = [_find(str(name), "MODEL", config, mesh, cleanup) for name in models]
        config = on_every_rank(mesh.host, partial(_with_teacher, config, teacher_source))
        with only_warnings():
            all_inputs = [on_every_rank(mesh.host, partial(_read_model, config, source)) for source in sources]
        first = all_inputs[0]
        dataset = first.datasets["val"]
        check_ranks_agree([{"val": dataset.fingerprint(with_prompts=True)}], mesh.host)

        pairs = zip(sources, all_inputs, strict=True)
        results = [_measure_model(source, inputs, mesh, samples_answers) for source, inputs in pairs]
        comparison = Comparison(dataset, _measure_teacher(teacher_source, first, mesh, samples_answers), results)
        return on_main_rank(mesh.host, partial(_write, comparison, page, first.text_format.tokenizer, shown_prompts))
