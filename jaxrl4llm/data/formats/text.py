"""Finds a text file's encoding, without guessing where a guess could change the words."""

import codecs
import io
import json
import logging
import re
from typing import IO, TextIO

from jaxrl4llm.base.errors import UsageError, require

_CHUNK = 2**20
# Other scripts have whole words beyond ASCII. Windows-1252 leaves five bytes unused, and its text
# hardly ever holds a UTF-8 sequence.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}"
)
_log = logging.getLogger(__name__)


def open_text(file: IO[bytes], name: str, encoding: str | None) -> TextIO:
    """Every line ending becomes a newline."""
    # It knows UTF-8, -16 and -32, with a mark or without, from the first four bytes.
    chosen = encoding or json.detect_encoding(file.read(4))
    if line := _first_bad_line(file, chosen):
        require(
            chosen == "utf-8" and not encoding and _is_western(file),
            f"{name}, line {line}, is not {chosen.removesuffix('-sig').upper()} text; save the "
            "file as UTF-8, or name its encoding, as in --encoding cp1251.",
        )
        chosen = "cp1252"
        _log.warning(
            "%s, line %d, is not UTF-8, so the file is read as Windows-1252; if it is not Western "
            "European, pass --encoding.",
            *(name, line),
        )
    file.seek(0)
    return io.TextIOWrapper(file, chosen)


def _first_bad_line(file: IO[bytes], encoding: str) -> int | None:
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        while chunk := file.read(_CHUNK):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    except (UnicodeError, TypeError, AssertionError) as error:
        raise UsageError(f"cannot read text as {encoding} ({error}); change --encoding.") from error
    return None


def _is_western(file: IO[bytes]) -> bool:
    file.seek(0)
    chunks = iter(lambda: file.read(_CHUNK), b"")
    return not any(_NOT_WESTERN.search(chunk) for chunk in chunks if not chunk.isascii())
