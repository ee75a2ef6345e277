import pytest

from stillhouse.core.api import load_config
from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.data.rows.expressions import with_applicable_filter
from stillhouse.core.data.rows.parsing import RowParser

ROW = {"prompt": "a", "completion": "b", "Lang": "en"}


@pytest.mark.parametrize(
    ("given", "fitting"),
    [
        ({"score": 1}, None),
        ({"score": 1, "lang": "en"}, {"lang": "en"}),
        ("score > 0", None),
        ("lang == 'en'", "lang == 'en'"),
        ("score is defined or lang == 'en'", "score is defined or lang == 'en'"),
    ],
)
def test_held_out_rows_are_filtered_by_the_columns_that_they_have(bench, given, fitting):
    rows = bench.file([ROW])
    data = load_config(bench.config({"data.train": rows, "data.val": rows, "data.filter": given})).data
    for split, expected in (("train", given), ("val", fitting)):
        (source,) = sources_of(data, split)
        assert with_applicable_filter(source, split, data, RowParser(source).is_header).filter == expected
