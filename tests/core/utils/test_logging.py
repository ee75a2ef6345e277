"""How sizes and text from files are shown."""

from stillhouse.core.utils.logging import format_bytes, printable


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[2J\r\n\tb") == "é\\x1b[2J\\r\n\tb"


def test_sizes_are_in_binary_units():
    assert list(map(format_bytes, (512, 2**20, 1.5 * 2**30))) == ["0.5 KiB", "1.0 MiB", "1.50 GiB"]
