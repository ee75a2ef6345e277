"""Finds the files of a source that is a file, a folder or a glob, and logs each one that it leaves out."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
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
DANGLING = "that are links to nothing. Fix the links, or remove them"
NOT_A_FILE = "that are pipes or devices. Save their content as files"
UNREADABLE = "that are folders which cannot be listed. Check their permissions"
REPEATED = "that are links to folders which are read anyway"
ENCLOSING = "that are links to a folder around one that is read. Link to the folders within it"
NAMED_AS_README = "that are named as a readme or a licence. To read one, rename it or make it a source of its own"
MATCHED_FOLDER = "that are folders. To read what is in them, use ** in the pattern"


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
    finder = _Finder(source)
    if path.is_dir():
        if has_saved_splits(source):
            path = _saved_split(path, source, split)
        files = finder.in_folder(path)
        fault = "holds no data files"
    elif path.is_symlink():
        files = []
        fault = f"is a link to {path.readlink()}, which does not exist"
    else:
        files = finder.matching(path)
        fault = "matches no file" if "*" in source.path else "does not exist"
    finder.report(path)
    if not files:
        raise UserError(f"data.{split}: {path} {fault}. Check the path; a relative one starts from {Path.cwd()}")
    return files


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


class _Finder:
    """Lists a source's files, and keeps the reason for each that it leaves out."""

    def __init__(self, source: SourceConfig) -> None:
        self._has_format = source.format is not None
        self._left_out: dict[str, list[Path]] = defaultdict(list)  # by reason
        self._linked_folders: set[Path] = set()  # resolved
        self._saved_files: dict[Path, set[str] | None] = {}  # by folder

    def in_folder(self, folder: Path) -> list[Path]:
        self._linked_folders.add(folder.resolve())
        files = []
        for path in self._walk(folder):
            reason = self._reason_to_skip_file(path) or self._reason_to_skip_name(path)
            if reason:
                self._left_out[reason].append(path)
            else:
                files.append(path)
        return sorted(files)

    def matching(self, pattern: Path) -> list[Path]:
        matches = glob.glob(self._escaped(pattern), recursive=True)
        if not matches:  # as in "rows [v2]*.jsonl"
            matches = glob.glob(str(pattern).replace("[", "[[]"), recursive=True)
        files = []
        for path in sorted(map(Path, matches)):
            if path.is_dir():
                if "**" not in pattern.parts:
                    self._left_out[MATCHED_FOLDER].append(path)
            elif reason := self._reason_to_skip_file(path):
                self._left_out[reason].append(path)
            else:
                files.append(path)
        return files

    def report(self, source_path: Path) -> None:
        for reason, paths in self._left_out.items():
            names = [
                str(path.relative_to(source_path) if source_path.is_dir() else path) for path in paths[:NAMES_SHOWN]
            ]
            if len(paths) > NAMES_SHOWN:
                names.append("…")
            report = log.info if reason == DESCRIPTIONS else log.warning
            report("%s: left out %d files (%s) %s", source_path, len(paths), ", ".join(names), reason)

    def _escaped(self, pattern: Path) -> str:
        """Escapes the part of the pattern that is an existing folder, whose name may have brackets."""
        folder = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())
        return str(glob.escape(str(folder)) / pattern.relative_to(folder))

    def _walk(self, folder: Path) -> Iterator[Path]:
        """Yields all files in the folder and its subfolders, except hidden ones."""
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            self._left_out[UNREADABLE].append(folder)
            return
        for path in paths:
            if path.name.startswith("."):
                self._left_out[DESCRIPTIONS if TOOLS_OWN.fullmatch(path.name) else HIDDEN].append(path)
            elif not path.is_dir():
                yield path
            elif reason := path.is_symlink() and self._reason_to_skip_link(path):
                self._left_out[reason].append(path)
            else:
                yield from self._walk(path)

    def _reason_to_skip_link(self, link: Path) -> str | None:
        target = link.resolve()
        if any(target.is_relative_to(folder) for folder in self._linked_folders):
            return REPEATED
        if any(folder.is_relative_to(target) for folder in self._linked_folders):
            return ENCLOSING
        self._linked_folders.add(target)
        return None

    def _reason_to_skip_file(self, path: Path) -> str | None:
        """Returns why a file is no data, though a folder holds it or a pattern matches it."""
        if not path.is_file():
            return NOT_A_FILE if path.exists() else DANGLING
        if self._is_sidecar(path):
            return DESCRIPTIONS
        return None

    def _reason_to_skip_name(self, path: Path) -> str | None:
        file_format = format_of(path)
        if README_OR_LICENSE.fullmatch(path.name) and file_format in (None, "text"):
            # Only the usual ones go without a warning: license_terms.txt may well be meant as data.
            is_usual = not path.name.partition(".")[0].islower() or path.stem.isalpha()
            return DESCRIPTIONS if is_usual else NAMED_AS_README
        if file_format is None and not self._has_format:
            return DESCRIPTIONS if TOOLS_OWN.fullmatch(path.name) else UNKNOWN_FORMAT
        return None

    def _is_sidecar(self, path: Path) -> bool:
        """Returns whether `stillhouse generate` or `datasets` wrote the file beside the data."""
        if path.name.endswith(GENERATE_SETTINGS):
            return path.with_name(path.name.removesuffix(GENERATE_SETTINGS) or path.name).exists()
        if path.name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json"):
            return True
        if path.parent not in self._saved_files:
            self._saved_files[path.parent] = _files_of_saved_dataset(path.parent)
        saved = self._saved_files[path.parent]
        is_cache = path.name.startswith("cache-") and path.suffix == ".arrow"  # of a `map` over the saved dataset
        return saved is not None and path.name not in saved and (is_cache or path.name == "state.json")


def _files_of_saved_dataset(folder: Path) -> set[str] | None:
    """Returns the names of the data files that `Dataset.save_to_disk` wrote there, or None if it wrote none."""
    if not (folder / "state.json").is_file() or not (folder / "dataset_info.json").is_file():
        return None
    names = {entry["filename"] for entry in read_json(folder / "state.json").get("_data_files", [])}
    missing = sorted(name for name in names if not (folder / name).is_file())
    if missing:
        raise UserError(f"{folder} lacks {missing[0]}, which its state.json lists. Copy or save the dataset again")
    return names
