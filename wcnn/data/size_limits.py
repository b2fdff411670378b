"""The largest input that wcnn accepts. A year of 1,000 tags at one a minute is 526 million values."""

from wcnn.errors import WcnnError

MAX_TAGS = 5_000
MAX_ROWS = 100_000_000
MAX_VALUES = 2_000_000_000
MAX_CLASSES = 200
MAX_LINE_BYTES = 2**20
MAX_FILE_BYTES = 16 * 2**30
MAX_WORKBOOK_BYTES = 2**29
_MAX_NON_TAG_COLUMNS = 20  # such as timestamps and labels


def check_size(name: str, row_count: int, tag_count: int) -> None:
    """Raise WcnnError if the table `name` exceeds the size limits. Call it before the table is built."""
    if tag_count > MAX_TAGS:
        raise WcnnError(f"{name} has {tag_count:,} tags and the limit is {MAX_TAGS:,}. Export fewer tags.")
    if row_count > MAX_ROWS or row_count * tag_count > MAX_VALUES:
        raise WcnnError(
            f"{name} has about {row_count:,} rows of {tag_count:,} tags, and the limit is {MAX_ROWS:,} rows "
            f"or {MAX_VALUES:,} values. Export a shorter period or a longer sample period."
        )


def check_columns(row_count: int, column_count: int) -> None:
    """Apply `check_size` to a table whose tags are not yet separated from its other columns."""
    is_too_wide = column_count > MAX_TAGS + _MAX_NON_TAG_COLUMNS
    check_size("it", row_count, column_count if is_too_wide else min(column_count, MAX_TAGS))
