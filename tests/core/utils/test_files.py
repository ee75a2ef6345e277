"""Reading edited text files, and atomic writes."""

import errno
import os

import pytest

from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import partial_path, publish, read_json, read_text, remove_folder, write_json, writing


@pytest.mark.parametrize(
    "content",
    [
        "é\nb\n".encode(),
        "\ufeffé\r\nb\r\n".encode(),
        "\ufeffé\r\nb\r\n".encode("utf-16-le"),
        "\ufeffé\nb\n".encode("utf-16-be"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    assert read_text(tmp_path / "a") == "é\nb\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{\n"a": "\xe9"}', "a:2: this line is not UTF-8"), (b'{\n"a"}', "a:2: not valid JSON"), (b"[]", "JSON object")],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_json(tmp_path / "a")


def test_a_failed_write_is_a_message_and_keeps_the_old_content(tmp_path):
    path = tmp_path / "a.json"
    write_json(path, {"step": 1})
    partial_path(path).mkdir()
    with pytest.raises(UserError, match="Cannot write"):
        write_json(path, {"step": 2})
    assert read_json(path) == {"step": 1}


def test_a_folder_appears_whole_and_goes_whole(tmp_path):
    folder = tmp_path / "step-1"
    (partial_path(folder) / "inner").mkdir(parents=True)
    (partial_path(folder) / "inner/a").write_text("a")
    publish(folder)
    assert list(tmp_path.iterdir()) == [folder] and (folder / "inner/a").read_text() == "a"
    remove_folder(folder)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES, errno.EROFS, errno.ENOLCK, errno.EMFILE, errno.EXDEV])
def test_only_a_full_disk_is_blamed_on_space(number):
    with pytest.raises(UserError, match=os.strerror(number)) as caught, writing("a"):
        raise OSError(number, os.strerror(number))
    assert ("free space" in str(caught.value)) == (number == errno.ENOSPC)
