"""Class vocabularies, from a class list or the training labels, and each label's class index."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from epic_common.config import Task
from epic_common.errors import (
    EpicError,
    ErrorCollector,
    format_suggestion,
    format_truncated_list,
    raise_errors,
)
from epic_common.segments import UNKNOWN_LABEL
from epic_manifests.annotations import Annotation, Label, Splits, flatten_splits
from epic_manifests.vocabulary import check_class_count, normalize_label

_MAX_LISTED_LABELS = 20

FirstAnnotations = dict[str, dict[Label, Annotation]]
"""The first annotation that has each label, by split."""


def index_labels(
    task: Task,
    splits: Mapping[str, list[Annotation]],
    class_list: tuple[Path, dict[int, str]] | None,
    errors: ErrorCollector,
    notes: list[str],
    is_pooled: bool = False,
) -> tuple[dict[int, str], dict[Label, int]]:
    """Return the class names of `task` by ascending number, and the class index of each label.

    Args:
        task: The task whose labels are indexed.
        splits: The annotations of each split.
        class_list: The path and the names by number of the task's class list. If None, the classes
            are those of `train`.
        errors: Receives the labels that are not in `class_list`.
        notes: Receives the warnings.
        is_pooled: Whether to take the classes from all splits instead of `train`.
    """
    first_rows: FirstAnnotations = {
        split: {row.labels[task]: row for row in reversed(rows) if task in row.labels}
        for split, rows in splits.items()
    }
    training_rows = None if is_pooled else splits.get("train")
    training_rows = training_rows or list(flatten_splits(splits))
    label_counts = Counter(row.labels[task] for row in training_rows if task in row.labels)
    if class_list:
        class_names = class_list[1]
        _check_class_list(task, first_rows, *class_list)
    else:
        _check_numbering(task, first_rows)
        class_names = _build_vocabulary(label_counts, task)
    index_by_number = {class_number: index for index, class_number in enumerate(class_names)}
    index_by_name = {name: index for index, name in enumerate(class_names.values())}
    index_by_key = {normalize_label(name): index for name, index in index_by_name.items()}

    def get_class_index(label: Label) -> int:
        if label.number is None:
            return index_by_name.get(
                label.word, index_by_key.get(normalize_label(label.word), UNKNOWN_LABEL)
            )
        return index_by_number.get(label.number, UNKNOWN_LABEL)

    indexes = {label: get_class_index(label) for rows in first_rows.values() for label in rows}
    for split, rows in first_rows.items():
        unknown_label_rows = {
            _format_label(label): row
            for label, row in rows.items()
            if indexes[label] == UNKNOWN_LABEL
        }
        # Fuzzy matching is slow, so only the labels that the message lists get a suggestion.
        unknown_label_details = [
            (
                name,
                unknown_label_rows[name].location,
                format_suggestion(name, index_by_name) if index < _MAX_LISTED_LABELS else "",
            )
            for index, name in enumerate(sorted(unknown_label_rows))
        ]
        if class_list:
            with errors.collect_errors():
                raise_errors(
                    f"{split} has {task}s that {class_list[0]} does not list. Correct the labels, "
                    "or add them to the class list:",
                    [
                        f"{location}: {name!r}.{hint}"
                        for name, location, hint in unknown_label_details
                    ],
                    _MAX_LISTED_LABELS,
                )
        elif unknown_label_details:
            descriptions = (
                f"{name} ({location}{hint and f'.{hint}'})"
                for name, location, hint in unknown_label_details
            )
            notes.append(
                f"{split} has {task}s with no training example, which count as misses: "
                f"{format_truncated_list(descriptions, _MAX_LISTED_LABELS)}."
            )
    trained_indexes = {indexes[label] for label in label_counts}
    if (
        class_list
        and label_counts
        and (
            untrained_names := [
                name for name in index_by_name if index_by_name[name] not in trained_indexes
            ]
        )
    ):
        notes.append(
            f"{class_list[0]} lists {task}s with no training example, which cannot be learnt: "
            f"{format_truncated_list(untrained_names, _MAX_LISTED_LABELS)}. Only a stack can "
            "predict them, from their names."
        )
    return class_names, indexes


def assign_class_numbers(splits: Splits) -> Splits:
    """Assign class numbers to the labels of `--out` files, by class name, from numbered labels."""
    number_by_name = {
        (task, normalize_label(label.word or str(label.number))): label.number
        for row in flatten_splits(splits)
        for task, label in row.labels.items()
        if label.number is not None
    }

    def assign_row_class_numbers(row: Annotation) -> Annotation:
        labels = {
            task: Label(
                class_name, number_by_name.get((task, normalize_label(class_name)), class_number)
            )
            for task, (class_name, class_number) in row.labels.items()
        }
        return row._replace(labels=labels)

    return {
        split: [assign_row_class_numbers(row) if row.stamp else row for row in rows]
        for split, rows in splits.items()
    }


def _format_label(label: Label) -> str:
    return label.word if label.number is None else f"{label.word} {label.number}".strip()


def _check_class_list(
    task: Task, first_rows: FirstAnnotations, class_list_path: Path, class_names: dict[int, str]
) -> None:
    """Raise EpicError if a label's class number differs from its number in `class_names`."""
    numbers_by_name = defaultdict(list)
    for class_number, name in class_names.items():
        numbers_by_name[normalize_label(name)].append(class_number)
    raise_errors(
        f"The class numbers of these {task}s differ from {class_list_path} (an unnumbered list is "
        f"zero-based). Correct the labels or the list, or remove the column {task}_class:",
        [
            f"{row.location}: {class_name!r} is class {class_number}, but is listed as "
            f"{expected_numbers[0]}."
            for label_rows in first_rows.values()
            for (class_name, class_number), row in reversed(label_rows.items())
            if class_number is not None
            and class_number
            not in (
                expected_numbers := numbers_by_name.get(normalize_label(class_name), [class_number])
            )
        ],
    )


def _check_numbering(task: Task, first_rows: FirstAnnotations) -> None:
    """Raise EpicError if the label files number the classes of `task` inconsistently.

    Without a class list, the numbering of the files can be compared only by class name.
    """
    split_names = sorted(first_rows, key=lambda split: split != "train")
    labels = [
        (label, row) for split in split_names for label, row in reversed(first_rows[split].items())
    ]
    numbered_paths = {row.path: None for label, row in labels if label.number is not None}
    unnumbered_paths = {row.path: None for label, row in labels if label.number is None}
    if numbered_paths and unnumbered_paths:
        raise EpicError(
            f"The column {task}_class is in {format_truncated_list(numbered_paths)} but not in "
            f"{format_truncated_list(unnumbered_paths)}. Use the column in all files or none, or "
            f"set data.{task}_classes to a class list."
        )
    labels = [(label, row) for label, row in labels if label.word and label.number is not None]
    file_labels = {(row.path, normalize_label(label.word), label.number) for label, row in labels}
    # Unless one file has two names for a class, a second name from another file is a conflict.
    has_synonyms = len({(path, class_number) for path, _, class_number in file_labels}) < len(
        file_labels
    )
    row_by_name: dict[str, Annotation] = {}
    row_by_number: dict[int | None, Annotation] = {}
    conflicts = []
    for label, row in labels:
        first_row = row_by_name.setdefault(normalize_label(label.word), row)
        if first_row.labels[task].number == label.number:
            first_row = row_by_number.setdefault(label.number, row)
            if has_synonyms or normalize_label(first_row.labels[task].word) == normalize_label(
                label.word
            ):
                continue
        first_label = first_row.labels[task]
        conflicts.append(
            f"{row.location}: {label.word!r} is class {label.number}, but "
            f"{first_row.location}: {first_label.word!r} is class {first_label.number}."
        )
    raise_errors(
        f"The {task} class numbers are inconsistent. Use one numbering in all files, remove the "
        f"column {task}_class, or set data.{task}_classes to a class list:",
        conflicts,
    )


def _build_vocabulary(label_counts: Counter[Label], task: Task) -> dict[int, str]:
    """Return the class names by number, each in its most frequent spelling in `label_counts`.

    Labels without class numbers are numbered in sorted order.
    """
    groups: dict[str | int, Counter[str]] = defaultdict(Counter)
    for (class_name, class_number), label_count in label_counts.items():
        groups[normalize_label(class_name) if class_number is None else class_number][
            class_name
        ] += label_count
    class_counts = [key + 1 for key in groups if isinstance(key, int)]
    check_class_count(max(class_counts, default=len(groups)), f"The {task} labels")
    names = {}
    for index, (key, spelling_counts) in enumerate(sorted(groups.items())):
        name = min(
            spelling_counts,
            key=lambda class_name: (-spelling_counts[class_name], class_name.swapcase()),
        ) or str(key)
        names[key if isinstance(key, int) else index] = name
    return names
