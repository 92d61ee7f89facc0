"""Resolution of repeated labels: several raters, duplicates and conflicting classes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from epic_common.errors import EpicError, format_count, format_truncated_list
from epic_manifests.annotations import Annotation
from epic_manifests.participants import normalize_name
from epic_manifests.vocabulary import normalize_label, split_words

_MAX_CONCURRENT_LABELS = 64
"""The maximum number of labels that one label is compared with, for linear run time."""
_LATERALITY_WORDS = {"left", "right", "lh", "rh", "l", "r", "dominant", "nondominant"}


class _Source(NamedTuple):
    """One labelling pass, identified by its rater, file and section of the file."""

    rater: str
    path: Path
    names: tuple[str, ...]

    def list_names(self) -> list[str]:
        """Return the names by which `data.rater` can select this source, most specific first."""
        names = self.rater, *reversed(self.names), self.path.stem, *reversed(self.path.parts)
        return list(filter(None, names))

    def list_keywords(self, ignored_names: Collection[str] = ()) -> set[str]:
        """Return the source's names except `ignored_names`, and their words, in lower case."""
        names = [name for name in self.list_names() if name not in ignored_names]
        return set(map(str.casefold, names)) | split_words(" ".join(names))


def select_raters(
    rows: list[Annotation], raters: Sequence[str], notes: list[str]
) -> list[Annotation]:
    """Return `rows` with only the sources in `raters` wherever several label the same events.

    Raises:
        EpicError: If `raters` names neither of two conflicting sources.
    """
    selected_names = {name.casefold() for name in raters}

    def is_selected(source: _Source, other_source: _Source) -> bool:
        # A keyword of both sources, such as the home directory's name, selects neither.
        return not selected_names.isdisjoint(source.list_keywords() - other_source.list_keywords())

    rows_by_video = defaultdict(list)
    for row in rows:
        rows_by_video[row.video_id].append(row)
    rejected_sources: set[tuple[str, _Source]] = set()
    for video_id, video_rows in rows_by_video.items():
        unresolved_conflicts = []
        for source_a, source_b in _find_conflicts(video_rows):
            selections = {
                source_a: is_selected(source_a, source_b),
                source_b: is_selected(source_b, source_a),
            }
            if any(selections.values()):
                rejected_sources |= {
                    (video_id, source)
                    for source, is_source_selected in selections.items()
                    if not is_source_selected
                }
            else:
                unresolved_conflicts.append((source_a, source_b))
        # Other columns may divide a rejected rater's rows into sources with no conflicts.
        sources = set(map(_get_source, video_rows))
        paths = {source.path for source in sources if (video_id, source) in rejected_sources}
        rejected_sources |= {
            (video_id, source)
            for source in sources
            if source.path in paths and selected_names.isdisjoint(source.list_keywords())
        }
        for source_a, source_b in unresolved_conflicts:
            if rejected_sources.isdisjoint([(video_id, source_a), (video_id, source_b)]):
                raise EpicError(_describe_conflict(video_id, source_a, source_b))
    if not rejected_sources:
        return rows
    selected_rows = [
        row for row in rows if (row.video_id, _get_source(row)) not in rejected_sources
    ]
    notes.append(
        f"Skipped {format_count(len(rows) - len(selected_rows), 'label')} by raters other than "
        f"{format_truncated_list(raters)}, in "
        f"{format_truncated_list(sorted({video_id for video_id, _ in rejected_sources}))}."
    )
    return selected_rows


def merge_duplicates(rows: list[Annotation], notes: list[str]) -> list[Annotation]:
    """Drop each duplicate in `rows` that has no id, and generate the remaining missing ids."""
    unique_rows: list[Annotation] = []
    duplicate_locations = []
    conflict_locations = []
    classes_by_span: dict[tuple[str, str], set[object]] = defaultdict(set)
    id_counts: Counter[str] = Counter()
    for row in rows:
        # Derived from the content, so that ids are stable when rows are sorted or added.
        span_id = f"{row.video_id}_{row.start:.3f}_{row.stop:.3f}"
        seen_classes = classes_by_span[span_id, row.participant]
        classes = _get_classes(row)
        if classes in seen_classes and not row.id:
            duplicate_locations.append(row.location)
            continue
        if seen_classes - {classes}:
            conflict_locations.append(row.location)
        seen_classes.add(classes)
        if not row.id:
            id_counts[span_id] += 1
            occurrence_count = id_counts[span_id]
            row = row._replace(
                id=f"{span_id}_{occurrence_count}" if occurrence_count > 1 else span_id
            )
        unique_rows.append(row)
    if duplicate_locations:
        notes.append(
            f"{format_count(len(duplicate_locations), 'label')} dropped as duplicates (same "
            f"video, times and class): {format_truncated_list(duplicate_locations, 3)}."
        )
    if conflict_locations:
        notes.append(
            f"{format_count(len(conflict_locations), 'label')} with the same times as another "
            f"label but a different class: {format_truncated_list(conflict_locations, 3)}. A "
            "segment gets one prediction, so one label of each such pair counts as a miss."
        )
    return unique_rows


def _get_source(row: Annotation) -> _Source:
    return _Source(row.rater.casefold(), row.path, row.source)


def _get_classes(row: Annotation) -> tuple[str | int, ...]:
    """Return the class number, or else the normalised class name, of each label of `row`."""
    return tuple(
        normalize_label(class_name) if class_number is None else class_number
        for class_name, class_number in row.labels.values()
    )


def _find_conflicts(rows: list[Annotation]) -> Iterator[tuple[_Source, _Source]]:
    """Yield the pairs of sources that label the same events in one video's `rows`, and disagree."""
    labels_by_source = defaultdict(set)
    for row in rows:
        labels_by_source[_get_source(row)].add((row.start, row.stop, _get_classes(row)))
    if len(labels_by_source) == 1:
        return
    match_counts: Counter[tuple[_Source, _Source]] = Counter()
    active_rows: list[Annotation] = []
    for row in sorted(rows, key=lambda row: row.start):
        active_rows = [other_row for other_row in active_rows if other_row.stop > row.start][
            -_MAX_CONCURRENT_LABELS:
        ]
        for other_row in active_rows:
            first_source, second_source = sorted([_get_source(row), _get_source(other_row)])
            match_counts[first_source, second_source] += (
                first_source != second_source and _is_same_event(row, other_row)
            )
        active_rows.append(row)
    for (first_source, second_source), match_count in (+match_counts).items():
        labels = labels_by_source[first_source], labels_by_source[second_source]
        is_mostly_matched = 2 * match_count > min(map(len, labels))
        # Left-hand and right-hand sources often have concurrent labels of the same class.
        first_laterality = (
            first_source.list_keywords(second_source.list_names()) & _LATERALITY_WORDS
        )
        second_laterality = (
            second_source.list_keywords(first_source.list_names()) & _LATERALITY_WORDS
        )
        has_different_laterality = (
            first_laterality - second_laterality and second_laterality - first_laterality
        )
        is_conflict = first_source.rater != second_source.rater or (
            is_mostly_matched and not has_different_laterality
        )
        if is_conflict and labels[0] != labels[1]:
            yield first_source, second_source


def _is_same_event(row: Annotation, other_row: Annotation) -> bool:
    """Return whether `row` and `other_row` label the same event of one participant.

    Labels of two raters must overlap by more than half of the shorter one. Labels of one rater must
    have equal classes and an intersection over union above 0.5.
    """
    if row.participant != other_row.participant and normalize_name(
        row.participant
    ) != normalize_name(other_row.participant):
        return False
    overlap = min(row.stop, other_row.stop) - max(row.start, other_row.start)
    durations = row.stop - row.start, other_row.stop - other_row.start
    if row.rater.casefold() != other_row.rater.casefold():
        return 2 * overlap > min(durations)
    return _get_classes(row) == _get_classes(other_row) and 2 * overlap > sum(durations) - overlap


def _describe_conflict(video_id: str, first_source: _Source, second_source: _Source) -> str:
    def get_distinct_name(source: _Source, other_source: _Source) -> str:
        unique_names = [
            name for name in source.list_names() if name not in other_source.list_names()
        ]
        return unique_names[0] if unique_names else source.path.stem

    names = (
        get_distinct_name(first_source, second_source),
        get_distinct_name(second_source, first_source),
    )
    paths = format_truncated_list(dict.fromkeys([first_source.path, second_source.path]))
    return (
        f"{paths}: {names[0]!r} and {names[1]!r} label the same events in {video_id}, so they "
        f'appear to be two raters. Select one with data.rater = "{names[0]}". If they are not '
        "raters, list both in data.rater."
    )
