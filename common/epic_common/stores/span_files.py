"""HDF5 files with one row for each time span: the embedding caches and the thumbnail store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from epic_common.errors import EpicError
from epic_common.files import stage_file
from epic_common.spans import Span
from epic_common.stores.caches import CacheRecord, open_cache

RowWriter = Callable[[Span, NDArray[Any]], None]
_COMMAND = "embeddings"
_COPY_BATCH_SIZE = 256


def read_span_index[Record: CacheRecord](
    path: Path, record_class: type[Record]
) -> tuple[Record, dict[Span, int]]:
    """Return the record of the file `path`, and the row index of each span."""
    with open_cache(path, _COMMAND) as file:
        return record_class.from_file(file, path), _read_row_indices(file)


@contextmanager
def open_span_reader(path: Path) -> Iterator[Callable[[Sequence[Span]], NDArray[Any]]]:
    """Open the file `path`, and yield a function that returns the rows of given spans."""
    with open_cache(path, _COMMAND) as file:
        span_index = _read_row_indices(file)
        features = file["features"]

        def read_rows(spans: Sequence[Span]) -> NDArray[Any]:
            if not all(span in span_index for span in spans):
                raise EpicError(f"{path} was replaced during the run. Rerun the command.")
            rows = np.array([span_index[span] for span in spans])
            values: NDArray[Any] = features[rows.min() : rows.max() + 1][rows - rows.min()]
            return values

        yield read_rows


@contextmanager
def open_span_writer(
    path: Path, record: CacheRecord, new_spans: Iterable[Span], cached_spans: Sequence[Span] = ()
) -> Iterator[RowWriter]:
    """Yield a function that writes the row of one of `new_spans`.

    The rows of `cached_spans` are copied from the existing file. Rows are written directly to a
    temporary file, which replaces `path` if the block succeeds.
    """
    span_index = {span: row for row, span in enumerate(sorted([*cached_spans, *new_spans]))}
    with (
        stage_file(path) as temporary_path,
        temporary_path.open("w+b") as stream,
        h5py.File(stream, "w") as file,
    ):
        file.attrs["epic"] = record.to_json()
        file["span"] = list(span_index)

        def write_rows(spans: Sequence[Span], rows: NDArray[Any]) -> None:
            shape = len(span_index), *rows.shape[1:]
            row_indices = [span_index[span] for span in spans]
            file.require_dataset("features", shape, rows.dtype)[row_indices] = rows

        if sorted_spans := sorted(cached_spans):
            with open_span_reader(path) as read_rows:
                for start in range(0, len(sorted_spans), _COPY_BATCH_SIZE):
                    spans = sorted_spans[start : start + _COPY_BATCH_SIZE]
                    write_rows(spans, read_rows(spans))
        yield lambda span, row: write_rows([span], row[None])


def _read_row_indices(file: h5py.File) -> dict[Span, int]:
    """Return the row index of each span in `file`."""
    return {(start, stop): row for row, (start, stop) in enumerate(file["span"][:].tolist())}
