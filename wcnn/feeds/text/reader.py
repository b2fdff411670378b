"""Parses a byte stream of CSV or JSON lines as samples, in bounded memory. No malformed line stops it."""

import csv
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from wcnn.config import DataConfig
from wcnn.data.parsing.csv_dialect import MAX_HEADER_LINES, SEPARATORS
from wcnn.data.recording import format_names
from wcnn.data.size_limits import MAX_LINE_BYTES
from wcnn.errors import WcnnError
from wcnn.feeds.text.csv_parser import CsvParser
from wcnn.feeds.text.line_decoder import read_lines

log = logging.getLogger(__name__)


def _parse_json(line: str) -> list[dict[str, Any]]:
    if not line.strip(SEPARATORS + " "):
        return []
    sample = json.loads(line)
    if not isinstance(sample, dict):
        raise ValueError("it is not a JSON object")
    return [sample]


def read_samples(
    stream: BinaryIO, tags: Sequence[str], settings: DataConfig
) -> Iterator[list[dict[str, Any]]]:
    """Yield non-empty batches of samples for `SampleReader`, as CSV or JSON lines arrive on `stream`.

    A malformed line gives an empty sample, and so does a row of empty cells in a feed without times.

    Raises:
        WcnnError: If no CSV header arrives, or the first is of a wide table and lacks one of `tags`.
    """
    csv_parser = CsvParser(tags, settings)
    is_json = False
    line_count = 0
    for lines in read_lines(stream, settings.encoding):
        batch: list[dict[str, Any]] = []
        for line in lines:
            line_count += 1
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"it is longer than the limit of {MAX_LINE_BYTES:,} bytes")
                is_json = is_json or (not csv_parser.header and line.lstrip().startswith("{"))
                batch += _parse_json(line) if is_json else csv_parser.parse(line)
            except (ValueError, csv.Error, RecursionError) as error:
                log.warning("Line %d is malformed: %s.", line_count, error)
                batch.append({})
        if batch:
            yield batch
        if line_count > MAX_HEADER_LINES and not (is_json or csv_parser.header):
            break
    if line_count > 1 and not (is_json or csv_parser.header):
        raise WcnnError(
            f"No header names the model's tags ({format_names(tags)}). Start with one, or send JSON lines. "
            "For a long table, set data.tag_column and data.value_column."
        )
