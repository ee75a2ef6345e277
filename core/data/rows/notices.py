"""What a user should know about a row that was nevertheless used. A source reports each kind once, with a count."""

from typing import NamedTuple


class Notice(NamedTuple):
    """Notices with equal `what` and `cure` are counted together."""

    what: str  # completes "N rows ...", as in "have tool calls that the chat template leaves out"
    cure: str  # a sentence
    example: str = ""  # a short piece of this row
    column: str = ""  # set if it is about an unread column. A run whose rewards read that one does not report it
