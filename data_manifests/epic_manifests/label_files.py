"""Discovery of a split's label files, and dispatch to the reader of each format."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from epic_common.config import DataConfig
from epic_common.errors import EpicError, ErrorCollector, format_truncated_list
from epic_common.files import VIDEO_SUFFIXES, decode_text_file, read_text
from epic_common.video.sources import walk_directories
from epic_manifests import tables, tools, workbooks
from epic_manifests.class_directories import read_class_directories
from epic_manifests.entries import LabelFile
from epic_manifests.predicted_labels import list_versions, read_written_timeline, select_version
from epic_manifests.table_entries import is_annotation_table, read_annotation_table
from epic_manifests.tools.per_frame import MAPPING_FILE

_LABEL_SUFFIXES = (*tables.SUFFIXES, ".eaf", ".boris")
_UNSUPPORTED_SUFFIXES = (*tables.UNSUPPORTED_SUFFIXES, ".boris.gz")
_BUNDLE_SUFFIX = ".bundle"
# Media, features, and the settings and backups that labelling tools write next to label files.
_IGNORED_SUFFIXES = {
    *VIDEO_SUFFIXES,
    *(".jpg", ".jpeg", ".png", ".wav", ".mp3", ".npy", ".pfsx", ".001", ".md", _BUNDLE_SUFFIX),
}
# Another code page decoded as cp1252 yields characters outside this set, or long runs of them.
_WESTERN_CHARACTERS = "àáâäåçèéëíîñóôöúüÀÁÂÄÅÇÉËÍÎÑÓÔÖÚÜß°\u2018\u2019“”–—…"
_MOJIBAKE = re.compile(
    f"[^\\0-\\x7f{_WESTERN_CHARACTERS}]|[^\\0-\\x7f]{{3}}|^[^A-Za-z]*[^\\0-\\x7f][^A-Za-z]*$"
)


def iter_files(directory: Path, work_directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` recursively, in sorted order.

    Hidden files, Excel lock files, `work_directory` and output directories are skipped.
    """
    for parent, subdirectories, files in walk_directories(directory, work_directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith("__MACOSX")]
        yield from (parent / name for name in files if not name.startswith((".", "~$")))


def has_label_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*tables.SUFFIXES, *tools.SUFFIXES, ".txt")


def is_label_file(path: Path) -> bool:
    """Return whether `path` is detected as a labelling tool's export or an annotation table."""
    has_table_suffix = path.suffix.lower() in (*tables.SUFFIXES, ".txt")
    return has_label_suffix(path) and (
        tools.is_export(path) or (has_table_suffix and is_annotation_table(path))
    )


def is_unsupported(path: Path) -> bool:
    """Return whether `path` has the suffix of an unsupported label file format."""
    return path.name.lower().endswith(_UNSUPPORTED_SUFFIXES)


def list_label_paths(path: Path, config: DataConfig) -> list[Path]:
    """Expand a split's `path`, which is a directory, a .bundle list or a file, to file paths."""
    if path.is_dir():
        class_lists = (config.verb_classes, config.noun_classes)
        return [file for file in iter_files(path, config.work) if file not in class_lists]
    if path.suffix.lower() == _BUNDLE_SUFFIX:
        # MS-TCN's splits/*.bundle lists files in groundTruth.
        names = filter(None, map(str.strip, read_text(path, config.encoding).splitlines()))
        return [path.parent.parent / "groundTruth" / Path(name).name for name in names]
    return [path]


def read_labels(
    path: Path, config: DataConfig, split: str, errors: ErrorCollector, notes: list[str]
) -> list[LabelFile]:
    """Read the label file `path`, or all label files under the directory `path`.

    A directory without label files is read as clips in one subdirectory per class. Errors in single
    files go to `errors`, and warnings to `notes`. `split` selects a workbook's sheet.
    """
    paths = list_label_paths(path, config)
    selected_paths = _select_versions(paths, errors, notes)
    if path.is_dir():
        selected_paths = _select_label_files(path, selected_paths, notes)
        if not selected_paths:
            return [read_class_directories(path, paths, config.videos)]
    files = []
    for file_path in selected_paths:
        with errors.collect_errors():
            files += _read_file(file_path, config, split, errors, notes)
    if background_names := sorted({name for file in files for name in file.background_names}):
        notes.append(
            f"{path}: frames labelled {format_truncated_list(background_names)} are read as "
            "background. See data.background."
        )
    return files


def _select_versions(paths: list[Path], errors: ErrorCollector, notes: list[str]) -> list[Path]:
    """Return `paths` with one version of each timeline in an `--out` directory."""
    groups = defaultdict(list)
    for path in paths:
        groups[tuple(list_versions(path)) or path].append(path)
    selected_paths: list[Path | None] = []
    for key, versions in groups.items():
        with errors.collect_errors():
            selected_paths.append(
                select_version(versions, notes) if isinstance(key, tuple) else key
            )
    return list(filter(None, selected_paths))


def _select_label_files(directory: Path, paths: list[Path], notes: list[str]) -> list[Path]:
    """Return the label files among `paths`, and add a warning on unknown formats to `notes`."""
    selected_paths = []
    skipped_paths = []
    for path in paths:
        suffix = path.suffix.lower()
        if is_companion_file(path):
            continue
        if suffix in _LABEL_SUFFIXES or is_unsupported(path) or is_label_file(path):
            selected_paths.append(path)
        elif suffix not in _IGNORED_SUFFIXES:
            skipped_paths.append(path.relative_to(directory))
    if skipped_paths:
        notes.append(
            f"{directory}: skipped files in an unknown format: "
            f"{format_truncated_list(skipped_paths)}."
        )
    return selected_paths


def is_companion_file(path: Path) -> bool:
    """Return whether `path` is MS-TCN's class list, or DeepEthogram's predictions for a video."""
    is_prediction = path.name.endswith("_predictions.csv") and tools.is_export(path)
    return path.name == MAPPING_FILE or is_prediction


def _read_file(
    path: Path, config: DataConfig, split: str, errors: ErrorCollector, notes: list[str]
) -> list[LabelFile]:
    """Read `path` as a labelling tool's export or, failing that, as an annotation table."""
    if path.name.lower().endswith(".gz"):
        raise EpicError(f"{path} is compressed. Decompress it, or save the project as .boris.")
    timeline = read_written_timeline(path)
    export = (
        None if config.dataset else tools.read_export(path, config, errors, notes, bool(timeline))
    )
    files = [export] if export else read_annotation_table(path, config, split, errors)
    if timeline:  # A file that an earlier release wrote contains no stamp.
        stamp = timeline.stamp
        for entry in (entry for file in files for entry in file.entries):
            entry.cells.setdefault("prediction", stamp)
    rows = (
        (entry.position, (*entry.media, *entry.cells.values()))
        for file in files
        for entry in file.entries
    )
    check_encoding(path, config.encoding, rows, notes)
    return files


def check_encoding(
    path: Path, encoding: str | None, rows: Iterable[tuple[str, Iterable[str]]], notes: list[str]
) -> None:
    """Raise EpicError if `rows` from `path` may have been decoded with the wrong encoding.

    Each item of `rows` is a position in the file and its texts. `encoding` is `data.encoding`. A
    fallback to cp1252 without mojibake only adds a warning to `notes`.
    """
    texts = [(position, text) for position, cells in rows for text in cells if not text.isascii()]
    if not texts or path.suffix.lower() in (*workbooks.SUFFIXES, ".zip"):
        return
    used_encoding = decode_text_file(path, encoding)[1]
    is_encoding_known = used_encoding.startswith("utf") or used_encoding == encoding
    for position, text in texts:
        may_be_misdecoded = not is_encoding_known and (
            encoding or used_encoding != "cp1252" or _MOJIBAKE.search(text)
        )
        if may_be_misdecoded or "\ufffd" in text:
            raise EpicError(
                f"{path} is not valid {encoding or 'UTF-8'}: {position} decodes to {text!r}. Save "
                'the file as "CSV UTF-8", or set data.encoding to its encoding, such as "cp1252" '
                '(Western), "cp1250" (Central European), "cp1251" (Cyrillic), "cp932" (Japanese) '
                'or "gbk" (Chinese).'
            )
    if not is_encoding_known:
        notes.append(
            f"{path} is not UTF-8, and was read as cp1252: {texts[0][0]} has {texts[0][1]!r}. Set "
            "data.encoding to confirm or override the encoding."
        )
