"""Finds a source's files or hub dataset, and picks the reader for each."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.readers.json_rows import read_json_rows
from stillhouse.core.data.readers.plain_text import read_plain_text
from stillhouse.core.data.readers.streams import Record, within_limits
from stillhouse.core.data.readers.tables import IsHeader, read_csv, read_parquet
from stillhouse.core.data.readers.tasks import read_task
from stillhouse.core.errors import UserError, first_line, import_extra
from stillhouse.core.logs import log

EXTENSIONS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".parquet": "parquet",
}
HUB_SPLITS = {"train": "train", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class OpenSource:
    identity: Any  # changes whenever the rows may have
    records: Callable[[], Iterator[Record]]


def _format_of(path: Path) -> str | None:
    name = re.sub(r"\.(gz|zst|zstd)$", "", path.name.lower())
    return EXTENSIONS.get(Path(name).suffix)


def _folder_files(folder: Path, source: SourceConfig) -> list[Path]:
    visible = (path for path in folder.rglob("*") if not any(p.startswith(".") for p in path.relative_to(folder).parts))
    files = sorted(path for path in visible if path.is_file() and not path.name.upper().startswith(("README", "LICEN")))
    chosen = [path for path in files if source.format or _format_of(path)]
    if len(chosen) < len(files):
        left_out = sorted(set(files) - set(chosen))
        log.warning(
            "%s: left out %d files that are in no data format, such as %s", folder, len(left_out), left_out[0].name
        )
    return chosen


def _files(source: SourceConfig, key: str) -> list[Path]:
    path = Path(source.path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = _folder_files(path, source)
    else:
        files = sorted(match for match in map(Path, glob.glob(str(path), recursive=True)) if match.is_file())
    if not files:
        fault = (
            "holds no data files" if path.is_dir() else "matches no file" if "*" in source.path else "does not exist"
        )
        raise UserError(f"{key}: {path} {fault}. Check the path; a relative one starts from {Path.cwd()}")
    return files


def _is_hub_id(source: SourceConfig) -> bool:
    path = Path(source.path)
    looks_local = path.exists() or _format_of(path) is not None or path.parent.is_dir()
    return source.format is None and not looks_local and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source.path) is not None


def _open_hub(source: SourceConfig, split: str) -> OpenSource:
    datasets = import_extra(
        "datasets", "datasets", f"data.{split}: {source.path} is not a local path, and a hub dataset"
    )
    try:
        rows = datasets.load_dataset(
            source.path, source.subset, split=source.split or HUB_SPLITS[split], revision=source.revision
        )
    except Exception as error:  # the library raises many kinds
        raise UserError(
            f"data.{split}: cannot load the hub dataset {source.path}: {first_line(error)}. "
            "Check its name, subset and split"
        ) from error
    records = (Record(f"{source.path}, row {number}", within_limits(row)) for number, row in enumerate(rows, 1))
    return OpenSource(rows._fingerprint, lambda: records)


def open_source(source: SourceConfig, split: str, is_header: IsHeader) -> OpenSource:
    key = f"data.{split}"
    if source.path.startswith("task:"):
        return OpenSource(split, lambda: read_task(source, split))
    if source.format == "hub" or _is_hub_id(source):
        return _open_hub(source, split)
    files = {path: source.format or _format_of(path) for path in _files(source, key)}
    for name in ("subset", "split", "revision"):
        if getattr(source, name) is not None:
            raise UserError(
                f"{key}: {name} is for hub datasets, and {source.path} is local. Remove it, or set format: hub"
            )
    for path, kind in files.items():
        if kind is None:
            raise UserError(f"{key}: cannot tell the format of {path}. Set {key}.format to json, parquet, csv or text")
    if "text" not in files.values() and (source.window or source.eos or source.bos is not None):
        log.warning("window, bos and eos have no effect on %s, which is not plain text", source.path)
    if "text" in files.values() and source.filter is not None:
        raise UserError(
            f"{key}: {source.path} is plain text, which has no columns to filter by. Set its filter to null"
        )

    def read(path: Path) -> Iterator[Record]:
        if files[path] == "csv":
            return read_csv(path, source.encoding, is_header)
        if files[path] == "parquet":
            return read_parquet(path)
        return (read_json_rows if files[path] == "json" else read_plain_text)(path, source.encoding)

    def records() -> Iterator[Record]:
        for path, folder in ((path, path.parent) for path in files):
            yield from (Record(record.where, record.value, folder) for record in read(path))

    return OpenSource([file_identity(str(path.resolve())) for path in files], records)


def file_identity(path: str) -> list[Any]:
    """Unlike the modification time, the change time cannot be set back by a copy or an archive."""
    status = os.stat(path)
    return [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
