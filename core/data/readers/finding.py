"""Finds the files of a source that is a file, a folder or a glob, and logs each one that it leaves out."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log

FORMAT_OF_SUFFIX = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
COMPRESSION_SUFFIX = re.compile(r"\.(gz|zst|zstd)$")
SPLIT_NAMES = {"train": ["train"], "val": ["validation", "val", "valid", "dev"], "test": ["test"]}
README_OR_LICENSE = re.compile(r"(?i)(readme|licen[cs]e)([._-].*)?")
TOOLS_OWN = re.compile(r"\._.*|\.(git.*|cache|DS_Store|ipynb_checkpoints|huggingface)|_SUCCESS")
GENERATE_SETTINGS = ".settings.json"  # follows the name of the file that `stillhouse generate` wrote
NAMES_SHOWN = 5

# Why a file is left out, in words that follow "N files".
DESCRIPTIONS = "that describe the data or belong to a tool"  # the one reason that is no cause for a warning
UNKNOWN_FORMAT = "that are in no data format. To read them, set the source's format"
HIDDEN = "that are hidden. To read one, rename it or make it a source of its own"
NOT_A_FILE = "that are links to nothing, pipes or devices. Put files in their place, or remove them"
UNREADABLE = "that are folders which cannot be listed. Check their permissions"
LOOP = "that are links into or around a folder that is read. If rows are missing, link to their own folder"
NAMED_AS_README = "that are named as a readme or a licence. To read one, rename it or make it a source of its own"
MATCHED_FOLDER = "that are folders. To read what is in them, use ** in the pattern"

Entry = tuple[Path, str | None]  # a path, and the reason to leave it out, if there is one


def format_of(path: Path) -> str | None:
    name = COMPRESSION_SUFFIX.sub("", path.name.lower())
    return FORMAT_OF_SUFFIX.get(Path(name).suffix)


def has_saved_splits(source: SourceConfig) -> bool:
    """Returns whether the source is a folder in which `datasets` saved several splits."""
    return (Path(source.path).expanduser() / "dataset_dict.json").is_file()


def find_files(source: SourceConfig, split: str) -> list[Path]:
    """Returns the one file, the folder's data files or the glob's matches, in name order."""
    path = Path(source.path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        if has_saved_splits(source):
            path = _saved_split(path, source, split)
        entries = _walk(path, source.format is not None, folders_read={path.resolve()})
        fault = "holds no data files"
    elif path.is_symlink():
        raise UserError(f"data.{split}: {path} is a link to {path.readlink()}, which does not exist. Fix the link")
    else:
        entries = _matches(path)
        fault = "matches no file" if "*" in source.path else "does not exist"

    by_reason: dict[str | None, list[Path]] = defaultdict(list)
    for entry, reason in entries:
        by_reason[reason].append(entry)
    files = by_reason.pop(None, [])
    for reason, paths in by_reason.items():
        names = [str(entry.relative_to(path) if path.is_dir() else entry) for entry in paths[:NAMES_SHOWN]]
        if len(paths) > NAMES_SHOWN:
            names.append("…")
        report = log.info if reason == DESCRIPTIONS else log.warning
        report("%s: left out %d files (%s) %s", path, len(paths), ", ".join(names), reason)
    if not files:
        raise UserError(f"data.{split}: {path} {fault}. Check the path; a relative one starts from {Path.cwd()}")
    return sorted(files)


def _saved_split(folder: Path, source: SourceConfig, split: str) -> Path:
    saved = read_json(folder / "dataset_dict.json").get("splits", [])
    wanted = [source.split] if source.split else SPLIT_NAMES[split]
    name = next((name for name in wanted if name in saved), None)
    if name is None:
        raise UserError(
            f"data.{split}: {folder} has no split {wanted[0]!r}. Set the source's split to one of {', '.join(saved)}"
        )
    log.info("%s: of its splits (%s), data.%s is %s", folder, ", ".join(saved), split, name)
    return folder / name


def _matches(pattern: Path) -> Iterator[Entry]:
    # The part of the pattern that is an existing folder is escaped, since its name may have brackets.
    folder = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())
    matches = glob.glob(str(glob.escape(str(folder)) / pattern.relative_to(folder)), recursive=True)
    if not matches:  # as in "rows [v2]*.jsonl"
        matches = glob.glob(str(pattern).replace("[", "[[]"), recursive=True)
    saved_files_in = cache(_files_of_saved_dataset)
    for path in sorted(map(Path, matches)):
        if not path.is_dir():
            yield path, _reason_to_skip_file(path, saved_files_in(path.parent))
        elif "**" not in pattern.parts:
            yield path, MATCHED_FOLDER


def _walk(folder: Path, has_format: bool, folders_read: set[Path]) -> Iterator[Entry]:
    """Yields all that a folder and its subfolders hold. `folders_read` gains the targets of the links it follows."""
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        yield folder, UNREADABLE
        return
    saved_files = _files_of_saved_dataset(folder)
    for path in paths:
        if path.name.startswith("."):
            yield path, DESCRIPTIONS if TOOLS_OWN.fullmatch(path.name) else HIDDEN
        elif not path.is_dir():
            yield path, _reason_to_skip_file(path, saved_files) or _reason_to_skip_name(path, has_format)
        else:
            if path.is_symlink():
                target = path.resolve()
                if any(target.is_relative_to(read) or read.is_relative_to(target) for read in folders_read):
                    yield path, LOOP
                    continue
                folders_read.add(target)
            yield from _walk(path, has_format, folders_read)


def _reason_to_skip_file(path: Path, saved_files: set[str] | None) -> str | None:
    """Returns why a path is no data: it is no file, or `stillhouse generate` or `datasets` wrote it beside the data."""
    if not path.is_file():
        return NOT_A_FILE
    if path.name.endswith(GENERATE_SETTINGS):
        is_sidecar = path.with_name(path.name.removesuffix(GENERATE_SETTINGS) or path.name).exists()
    elif path.name == "state.json" or path.match("cache-*.arrow"):  # the cache of a `map` over a saved dataset
        is_sidecar = saved_files is not None and path.name not in saved_files
    else:
        is_sidecar = path.name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
    return DESCRIPTIONS if is_sidecar else None


def _reason_to_skip_name(path: Path, has_format: bool) -> str | None:
    file_format = format_of(path)
    if README_OR_LICENSE.fullmatch(path.name) and file_format in (None, "text"):
        # Only the usual ones go without a warning: license_terms.txt may well be meant as data.
        is_usual = not path.name.partition(".")[0].islower() or path.stem.isalpha()
        return DESCRIPTIONS if is_usual else NAMED_AS_README
    if file_format is None and not has_format:
        return DESCRIPTIONS if TOOLS_OWN.fullmatch(path.name) else UNKNOWN_FORMAT
    return None


def _files_of_saved_dataset(folder: Path) -> set[str] | None:
    """Returns the names of the data files that `Dataset.save_to_disk` wrote there, or None if it wrote none."""
    if not (folder / "state.json").is_file() or not (folder / "dataset_info.json").is_file():
        return None
    names = {entry["filename"] for entry in read_json(folder / "state.json").get("_data_files", [])}
    missing = sorted(name for name in names if not (folder / name).is_file())
    if missing:
        raise UserError(f"{folder} lacks {missing[0]}, which its state.json lists. Copy or save the dataset again")
    return names
