"""Which files a source is, and files that are not what they seem."""

import json

import datasets
import pytest

from tests.support.runs import refusal

PLAIN = {"chat_template": "none"}


def write_texts(rows, *names):
    """Each file has one row, which is the first letter of its name."""
    for name in names:
        rows.write(name, [{"text": name.rpartition("/")[2].lstrip(".")[0].lower()}])


def letters(rows, source, **options):
    return "".join(text[4] for text in rows.texts(source, **options))


def test_no_file_of_a_folder_is_left_out_without_a_word(rows, caplog):
    write_texts(rows, "d/a.jsonl", "d/licensing_qa.jsonl", "d/readme_qa.jsonl", "elsewhere/b.jsonl", "d/.hidden.jsonl")
    write_texts(rows, "d/README.md", "d/LICENSE.txt", "d/license_terms.txt", "d/notes.xlsx", "d/.git/c.json")
    folder = rows.folder / "d"
    (folder / "inner").symlink_to(rows.folder / "elsewhere")
    (folder / "loop").symlink_to(folder)
    (folder / "up").symlink_to(rows.folder)
    (folder / "gone.jsonl").symlink_to(rows.folder / "absent")

    assert letters(rows, folder) == "ablr"
    for name in (".hidden.jsonl", "license_terms.txt", "notes.xlsx", "loop, up", "gone.jsonl"):
        assert sum(f"({name})" in warning for warning in rows.warnings) == 1
    assert len(rows.warnings) == 5
    assert "(.git, LICENSE.txt, README.md)" in caplog.text


def test_brackets_in_names_stand_for_themselves(rows):
    write_texts(rows, "d [v2]/a.jsonl", "d [v2]/b.jsonl", "d v/c.jsonl", "e [1] x.jsonl")
    assert letters(rows, rows.folder / "d [v2]/*.jsonl") == "ab"
    assert letters(rows, rows.folder / "d [v2]/[b-z].jsonl") == "b"
    assert letters(rows, rows.folder / "e [1]*.jsonl") == "e"


def test_a_glob_names_the_links_and_folders_that_it_matches(rows):
    write_texts(rows, "d/a.jsonl", "d/more/b.jsonl")
    (rows.folder / "d/gone.jsonl").symlink_to("absent")
    assert letters(rows, rows.folder / "d/*") == "a"
    assert ["links to nothing" in rows.warnings[0], "more) that are folders" in rows.warnings[1]] == [True, True]
    assert "is a link to absent" in refusal(rows.load, rows.folder / "d/gone.jsonl")


@pytest.mark.parametrize("source", ["out", "out/*"])
def test_a_folder_with_generated_rows(rows, source):
    write_texts(rows, "out/a.jsonl")
    rows.write("out/a.jsonl.settings.json", json.dumps({"model": "m", "seed": 0}, indent=2))
    assert letters(rows, rows.folder / source) == "a"
    assert not rows.warnings


def test_saved_splits_stay_apart(rows):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "validation", "extra")}
    folder = rows.folder / "saved"
    datasets.DatasetDict(splits).save_to_disk(folder)
    datasets.load_from_disk(folder).map(lambda row: {"text": "mapped"})  # leaves cache files in the folder
    loaded = rows.load(folder, {"val": str(folder)})
    assert rows.shown(loaded) + rows.shown(loaded, "val") == ["<s>«train</s>»", "<s>«validation</s>»"]
    assert letters(rows, {"path": folder, "split": "extra"}) == "e"
    assert "one of train, validation, extra" in refusal(rows.load, {"path": folder, "split": "test"})
    next(folder.glob("train/data-*")).unlink()
    assert "lacks data-00000" in refusal(rows.load, folder)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet"])
def test_a_git_lfs_pointer_is_refused(rows, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    assert "git lfs pull" in refusal(rows.load, rows.write(name, pointer))


def test_rows_in_a_text_file(rows):
    path = rows.write("a.jsonl.txt", [{"prompt": "a", "completion": "b"}] * 2)
    assert rows.texts(path, PLAIN) == ["<s>a«b</s>»"] * 2
    assert "look like JSON, and are read as rows" in rows.warning
    assert rows.texts({"path": path, "format": "text"})[0].startswith('<s>«{"prompt"')
    assert not rows.warnings
    rows.load(rows.write("b.txt", "question\tanswer\na\tb\n"))
    assert "look like CSV" in rows.warning
    rows.load(rows.write("c.txt", "[1] a note, text, and {more}"))
    assert not rows.warnings


def test_a_csv_file_has_one_form(rows):
    path = rows.write("a.csv", "question,answer,text\na,b,\nc,,d\n")
    assert rows.texts(path, PLAIN) == ["<s>a«b</s>»"]
    assert "1 rows were left out" in rows.warning and "a.csv:3: " in rows.warning and "`answer`" in rows.warning


@pytest.mark.parametrize(
    ("lines", "answers"),
    [
        (['a\t"b', "c\td", 'e\tf"'], ['"b', "d", 'f"']),
        (['a\t"b" he said', 'c\t"d"', 'e\t5" long'], ['"b" he said', '"d"', '5" long']),
        (['a\t"say ""b"""', 'c\t"d, e"'], ['say "b"', "d, e"]),
        (['a\t"b', 'c"', "d\te"], ["b\nc", "e"]),
    ],
)
def test_quotes_in_a_tsv_file(rows, lines, answers):
    path = rows.write("a.tsv", "\n".join(["question\tanswer", *lines]))
    assert [text[5:-5] for text in rows.texts(path, PLAIN)] == answers


def test_rows_that_a_quote_may_have_swallowed_are_named(rows):
    rows.load(rows.write("a.tsv", 'question\tanswer\na\t"b\nc\td\ne\tf"\ng\t"h\ni"\n'), PLAIN)
    assert "look like rows of their own" in rows.warning
