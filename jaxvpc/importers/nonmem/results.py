"""Find the files that a run wrote: beside its control stream, or where bbr and PsN keep them."""

import filecmp
import re
from pathlib import Path
from typing import NamedTuple

from jaxvpc.errors import ModelError, listing
from jaxvpc.importers.nonmem.stream import Stream, read_stream
from jaxvpc.study.reading.decoding import read_text

_PSN_ROOT = "psn"
"""PsN runs a copy of the stream under this name, in a folder NM_run1 of its own."""
_CODE = ("PK", "DES", "ERROR", "PRED")


class _Place(NamedTuple):
    """A folder with results, and the name that NONMEM gave to them there."""

    folder: Path
    root: str

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.root}{suffix}"


class ResultFiles(NamedTuple):
    """The files that a run wrote, each of which may be missing.

    Attributes:
        ext: The estimates.
        phi: The subjects' effects.
        cov: The covariance of the estimates.
        folders: Where to look for the files of $TABLE, in this order.
    """

    ext: Path | None
    phi: Path | None
    cov: Path | None
    folders: list[Path]


def no_results(path: Path) -> ResultFiles:
    """For a control stream whose estimates are not there, or are not to be used. It may still have tables."""
    return ResultFiles(None, None, None, [path.parent, path.with_suffix("")])


def data_folders(path: Path) -> list[Path]:
    """What the name in $DATA may be relative to, in this order. bbr runs a .ctl file, unchanged, one folder down."""
    own = path.with_suffix("")
    by_bbr = path.with_suffix(".yaml").is_file() or (own / "bbi_config.json").is_file()
    if by_bbr and path.suffix.lower() == ".ctl":
        return [own, path.parent]
    return [path.parent, own] if own.is_dir() else [path.parent]


def find_results(path: Path, stream: Stream, folder: Path | None) -> ResultFiles:
    """Find the files of the last estimation step of the stream at ``path``. ``folder`` is the user's ``results=``."""
    if folder is None:
        places = [_Place(path.parent, path.stem), _Place(path.with_suffix(""), path.stem), *_psn_places(path, stream)]
    else:
        places = [_Place(folder, path.stem), _Place(folder, _PSN_ROOT), _Place(folder / "NM_run1", _PSN_ROOT)]
    found = {place: ext for place in places if (ext := _raw_output(place, stream)) is not None}
    if not found:
        if folder is not None:
            raise ModelError(f"results= is {folder}, which has no {path.stem}.ext or {_PSN_ROOT}.ext.")
        return no_results(path)
    chosen = _choose(found, path)
    if chosen.folder != path.parent:
        _require_same_code(stream, chosen, path.suffix)
    # PsN may have copied the .ext back, and left the others in its own folder.
    same = [chosen, *(place for place, ext in found.items() if _identical(ext, found[chosen]))]
    phi, cov = (next((x.file(suffix) for x in same if x.file(suffix).is_file()), None) for suffix in (".phi", ".cov"))
    return ResultFiles(found[chosen], phi, cov, [*(place.folder for place in same), path.parent])


def _raw_output(place: _Place, stream: Stream) -> Path | None:
    """The .ext, or the file that $ESTIMATION names for it. As any option does, FILE= holds for the later steps too."""
    usual, named, chain = place.file(".ext"), None, False
    for record in stream.all("ESTIMATION"):
        for option in record.options:
            if option.abbreviates("FILE") and option.path is not None:
                named, chain = option, any(x.value.upper() == "CHAIN" for x in record.options)
    if named is None or named.path is None:
        return usual if usual.is_file() else None
    # The FILE of METHOD=CHAIN holds starting values, and PsN copies psn.ext back under the stream's name.
    if (chain or named.value == f"{_PSN_ROOT}.ext") and usual.is_file():
        return usual
    if (place.folder / named.path).is_file() and not chain:
        return place.folder / named.path
    if usual.is_file():
        named.line.refuse(
            f"the last step writes its estimates to {named.value}, which is not in {place.folder}. {usual.name} is "
            f"from another step or run. Put {named.value} there."
        )
    return None


def _psn_places(path: Path, stream: Stream) -> list[_Place]:
    """The folders in which PsN has run this stream. They may have any name, and with -model_subdir lie one down."""
    places = []
    for parent in (path.parent, path.with_suffix("")):
        for folder in sorted(parent.glob("*/NM_run*")):
            place, index = _Place(folder, _PSN_ROOT), folder.parent / "model_NMrun_translation.txt"
            if index.is_file():
                # Each line is a stream's name, padded to 40 characters, and its folder.
                entries = re.findall(r"([^/\\\n]+?) *(NM_run\d+) *$", read_text(index), re.MULTILINE)
                ours = (path.name, folder.name) in entries
            else:
                copy = _copy_of_stream(place, path.suffix)
                named = folder.parent.name.startswith((f"{path.stem}.dir", f"{path.name}.dir"))
                ours = named or (copy is not None and _same_text(read_stream(copy), stream, None))
            if ours:
                places.append(place)
    return places


def _identical(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _choose(found: dict[_Place, Path], path: Path) -> _Place:
    """Among the results of several runs of one stream, those of the latest."""
    first, *others = found
    if all(_identical(found[first], found[place]) for place in others):
        return first
    # PsN keeps every run, and always copies the latest one's listing back.
    listings = path.with_suffix(".lst"), path.with_suffix("") / f"{path.stem}.lst"
    by_psn = [place for place in found if place.root == _PSN_ROOT]
    latest = [place for place in by_psn if any(_identical(place.file(".lst"), one) for one in listings)]
    if len(latest) == 1:
        return latest[0]
    if by_psn == others:  # The one result outside PsN's folders is the one that it copied back.
        return first
    raise ModelError(
        f"{path.name} has different results in {listing(str(place.folder) for place in found)}. "
        "Choose the folder with results=."
    )


def _copy_of_stream(place: _Place, suffix: str) -> Path | None:
    """The copy of the control stream that bbr or PsN ran there, if any."""
    return next((place.file(one) for one in (suffix, ".mod") if place.file(one).is_file()), None)


def _same_text(first: Stream, second: Stream, names: tuple[str, ...] | None) -> bool:
    """Whether two streams agree, but for spaces and comments, in the named records.

    Without ``names``, that is in all but the title and the data file's place, which the tools change.
    """

    def text(stream: Stream) -> str:
        records = [x for x in stream.records if (x.name in names if names else x.name not in ("PROBLEM", "DATA"))]
        pieces = [line.text for record in records for line in record.lines]
        if names is None:
            pieces += [option.name + option.value for option in stream.options("DATA")[1:]]
        return re.sub(r"[\s&]", "", "".join(pieces)).upper()

    return text(first) == text(second)


def _require_same_code(stream: Stream, place: _Place, suffix: str) -> None:
    """Refuse results whose own copy of the stream has other code than the stream has now."""
    copy = _copy_of_stream(place, suffix)
    if copy is not None and not _same_text(read_stream(copy), stream, _CODE):
        stream.refuse(
            f"its code has changed since the run in {place.folder}, so those results are not this model's. "
            f"Run it again, or read {copy}."
        )
