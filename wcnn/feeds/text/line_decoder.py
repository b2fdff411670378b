"""Incremental decoding of a byte stream to lines, with the encoding detection that files get."""

import codecs
from collections.abc import Iterable, Iterator
from functools import partial
from io import IncrementalNewlineDecoder
from itertools import chain
from typing import BinaryIO

from wcnn.data.parsing.csv_dialect import find_encoding
from wcnn.data.size_limits import MAX_LINE_BYTES
from wcnn.errors import WcnnError

_CHUNK_BYTES = 2**18
_BYTE_CODEC = "latin-1"  # It maps each byte to one character and back.


def _split_lines(chunks: Iterable[bytes], encoding: str) -> Iterator[list[str]]:
    try:
        text_decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    except LookupError:
        raise WcnnError(f"data.encoding {encoding!r} is unknown. Name a codec such as cp1252.") from None
    decoder = IncrementalNewlineDecoder(text_decoder, translate=True)
    remainder = ""
    for chunk in chunks:
        lines = (remainder + decoder.decode(chunk)).split("\n")
        remainder = lines.pop()[: MAX_LINE_BYTES + 1]
        yield lines
    yield (remainder + decoder.decode(b"", final=True)).split("\n")


def read_lines(stream: BinaryIO, encoding: str | None) -> Iterator[list[str]]:
    """Yield lists of the complete lines that have arrived. A long line is cut just past `MAX_LINE_BYTES`.

    Without `encoding`, it is detected from the first line that is not ASCII.
    """
    # `read1` returns what has arrived without blocking for more, as does `read` of an unbuffered stream.
    chunks = iter(partial(getattr(stream, "read1", stream.read), _CHUNK_BYTES), b"")
    if encoding:
        yield from _split_lines(chunks, encoding)
        return
    prefix = stream.read(1) + stream.read(1)
    if prefix in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # Its lines cannot be split before decoding.
        yield from _split_lines(chain([prefix], chunks), "utf_16")
        return

    def decode_line(line: bytes) -> str:
        nonlocal encoding
        if not encoding or encoding == "utf_16":  # UTF-16 cannot begin within a feed: that is line noise.
            encoding = find_encoding(line)
        return line.decode(encoding or "utf-8", errors="replace")

    for lines in _split_lines(chain([prefix], chunks), _BYTE_CODEC):
        yield [line if line.isascii() else decode_line(line.encode(_BYTE_CODEC)) for line in lines]
