"""What happened to a source's rows. It is kept in the token store, so that every run on that store reports it."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from stillhouse.core.data.rows.notices import Notice

MAX_KINDS = 32  # of notices, and of unread columns: every row may have columns of its own
EXAMPLE_CHARACTERS = 100
OTHER_KINDS = Notice("have faults of yet other kinds", "Mend those above, and these will be named.")


@dataclass
class CountedNotice:
    """One kind of notice, with the first row that had it."""

    what: str
    cure: str
    where: str
    example: str
    column: str = ""
    unit: str = "rows"
    rows: int = 0

    def describe(self, out_of: str, more: str = "") -> str:
        example = f"{self.where}: {self.example!r}" if self.example else self.where
        return f"{self.rows:,} {self.unit}{out_of} {self.what} (the first: {example}){more}. {self.cure}"


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)  # "truncated" samples; "filtered" and "skipped" rows
    first_fault: str | None = None  # why the first skipped row was skipped
    notices: dict[tuple[str, str], CountedNotice] = field(default_factory=dict)  # by `what` and `cure`

    def add_notices(self, notices: Iterable[Notice], where: str, unit: str = "rows") -> None:
        """Counts the notices of the row at `where`, each kind once."""
        kinds = set()
        for notice in notices:
            if (notice.what, notice.cure) not in self.notices and self._is_full_for(notice):
                notice = OTHER_KINDS._replace(example=notice.what)
            kind = (notice.what, notice.cure)
            if kind not in self.notices:
                self.notices[kind] = CountedNotice(
                    notice.what, notice.cure, where, _shortened(notice.example), notice.column, unit
                )
            kinds.add(kind)
        for kind in kinds:
            self.notices[kind].rows += 1

    def _is_full_for(self, notice: Notice) -> bool:
        return sum(bool(kept.column) == bool(notice.column) for kept in self.notices.values()) >= MAX_KINDS

    def warnings(self, used_columns: Collection[str], out_of: str = "") -> list[str]:
        """One for each kind of notice, and one for all unread columns but `used_columns`. `out_of` follows "N rows"."""
        lines = [notice.describe(out_of) for notice in self.notices.values() if not notice.column]
        unread = [notice for notice in self.notices.values() if notice.column and notice.column not in used_columns]
        if unread:
            first, *others = unread
            names = ", ".join(f"`{notice.column}` ({notice.rows:,} rows)" for notice in others)
            lines.append(
                first.describe(out_of, more=f"; nor {'is' if len(others) == 1 else 'are'} {names}" if others else "")
            )
        return lines

    def to_json(self) -> dict[str, Any]:
        notices = [asdict(notice) for notice in self.notices.values()]
        return {"counts": self.counts, "first_fault": self.first_fault, "notices": notices}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Tally":
        notices = [CountedNotice(**notice) for notice in fields.get("notices", [])]
        by_kind = {(notice.what, notice.cure): notice for notice in notices}
        return Tally(Counter(fields["counts"]), fields["first_fault"], by_kind)


def _shortened(text: str) -> str:
    return text if len(text) <= EXAMPLE_CHARACTERS else f"{text[:EXAMPLE_CHARACTERS]}…"
