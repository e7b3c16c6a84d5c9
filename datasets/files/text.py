"""Reads text that people saved with any editor or spreadsheet, and says what is wrong when it cannot."""

import codecs
import re
from pathlib import Path

from metaloom.errors import InputError, did_you_mean

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1\x15": "a Parquet file. Export it as CSV or JSON Lines",
    **{
        bytes([0x80, protocol]): "a pickle, which is never loaded. Export it as JSON"
        for protocol in range(2, 6)
    },
}
# Any bytes decode as Windows-1252. Other code pages betray themselves by long runs of accented letters
# (Cyrillic, Chinese) or by symbols inside words (Mac, DOS, Central European).
_MOJIBAKE = re.compile(
    r"[\xc0-\xff]{4}|[\xa1-\xff]{6}|[a-z][\u017d\u0160\u0178]"
    r"|[A-Za-z][\u0192\u2020\u2021\u02c6\u2030\u2039\u02dc\u201a\u201e\xa1-\xa8\xb3\xb9\xbf][a-z]"
)


def missing_file(path: Path) -> str:
    """Says that a path is not a file, with the nearest name in the deepest folder that does exist."""
    try:
        if path.exists():
            return f"{path} is {'a folder' if path.is_dir() else 'a device or pipe'}, not a file."
        absent = next(part for part in (path, *path.parents) if part.parent.is_dir())
        names = [entry.name for entry in absent.parent.iterdir()]
    except (OSError, ValueError, StopIteration):
        return f"{path} does not exist."
    other_case = [name for name in names if name.casefold() == absent.name.casefold()]
    hint = f" Did you mean '{other_case[0]}'?" if other_case else did_you_mean(absent.name, names)
    folder = "" if absent == path else f": there is no folder {absent}"
    return f"{path} does not exist{folder}.{hint}"


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with "\\n" line ends and no BOM."""
    try:
        if not path.exists() or path.is_dir():
            raise InputError(missing_file(path))
        with path.open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if max_bytes is not None and len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes. Is it the file you meant?")
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise InputError(f"{path} is {kind}.")
    text = _decode(data, path)
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Is it the file you meant?")
    # Files joined with `cat` keep a BOM at each seam, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _decode(data: bytes, path: Path) -> str:
    encoding = _unicode_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and (text := _as_windows_text(data)) is not None:
            return text
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not valid {encoding.removesuffix('-sig').upper()}, and the "
            "encoding cannot be told for sure. Save the file as UTF-8."
        ) from error


def _unicode_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(head) // 8 + 4 * min(even_zeros, odd_zeros):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8"


def _as_windows_text(data: bytes) -> str | None:
    if re.search(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]|[\xe3-\xe9][\x80-\xbf]{2}[\xe3-\xe9]", data):
        return None  # UTF-8 with damage in it
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return None if _MOJIBAKE.search(text) else text
