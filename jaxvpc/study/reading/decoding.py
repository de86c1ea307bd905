"""From a file to its bytes, and from bytes to text."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from jaxvpc.errors import StudyError, listing

_DECOMPRESSORS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}
_TAR = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# zipfile raises RuntimeError for a password, and for a method that it lacks.
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)


def unpack(path: Path) -> tuple[bytes, str]:
    """A file's bytes, out of any compression, and the suffix that then tells their format."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        try:
            if path.name.lower().endswith(_TAR):
                with tarfile.open(fileobj=file) as tar:
                    name = _only_file([member.name for member in tar if member.isfile()], path)
                    member = tar.extractfile(name)
                    assert member is not None
                    data = member.read()
            elif suffix == ".zip":
                with zipfile.ZipFile(file) as archive:
                    name = _only_file([member.filename for member in archive.infolist() if not member.is_dir()], path)
                    data = archive.read(name)
            elif suffix in _DECOMPRESSORS:
                data, name = _DECOMPRESSORS[suffix](file.read()), path.stem
            else:
                data, name = file.read(), path.name
        except StudyError:
            raise
        except _DAMAGE as error:
            raise StudyError(f"{path.name} is not a whole {suffix} file that can be opened ({error}).") from error
    return data, PurePosixPath(name).suffix.lower()


def _only_file(names: list[str], archive: Path) -> str:
    """The name of an archive's one file. Any other number is refused."""
    # macOS adds a hidden companion for each file that it packs.
    names = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    if len(names) != 1:
        raise StudyError(f"{archive.name} holds {len(names):,} files ({listing(names)}). Unpack the one to read.")
    return names[0]


def decode(data: bytes, source: str, encoding: str | None = None) -> str:
    """Text with plain newlines. By default the encoding is that of a byte-order mark, or UTF-8, or else Windows'.

    Without a mark, every choice spells digits, signs and separators alike and keeps different labels different. So a
    wrong one can misspell an accent, and cannot change a number.
    """
    if encoding is None and not data.isascii():
        from bs4 import UnicodeDammit

        # Latin-1 takes any bytes, so the library never goes on to guess from their statistics.
        text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    else:
        try:
            text = data.decode(encoding or "ascii")
        except (UnicodeError, LookupError) as error:
            raise StudyError(f"{source} cannot be read with encoding={encoding!r} ({error}).") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, which may be compressed."""
    return decode(unpack(path)[0], path.name, encoding)
