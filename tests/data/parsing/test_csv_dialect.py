import csv
import subprocess
import sys

from wcnn.data.parsing.csv_dialect import split_line


def test_long_quoted_cell_is_split_without_changing_field_size_limit():
    previous_limit = csv.field_size_limit()
    assert split_line(f'1,"{"x" * 500_000}"', ",") == ["1", "x" * 500_000]
    assert csv.field_size_limit() == previous_limit


def test_import_keeps_field_size_limit():
    code = (
        "import csv; limit = csv.field_size_limit();"
        "import wcnn.data.readers.reader, wcnn.feeds.text.reader; print(csv.field_size_limit() - limit)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0"
