"""Parsing a score file's `action_output` and mapping it to verb and noun classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from epic_common.config import TASKS, Task
from epic_common.errors import EpicError, format_count
from epic_ensemble.fusion import has_probability_sums

_OFFICIAL_VERB_STRIDE = 1000
"""The stride in the official evaluation's action ids, which are 1000 × verb + noun."""
_ACTION_CLASSES_HINT = (
    "Add action_classes, an (actions, 2) array of each column's verb and noun class numbers, "
    "or remove action_output to rank by verb × noun."
)


@dataclass(frozen=True)
class ActionScores:
    """Sparse action scores, in which each row can cover different verb-noun pairs.

    Rows are views of the score file's arrays, so no data is copied.
    """

    pairs: Sequence[NDArray[np.intp]]
    """The flat pair indices of each row, verb × noun_count + noun: (actions,)."""
    values: Sequence[NDArray[Any]]
    has_logits: bool

    @classmethod
    def from_head(cls, logits: NDArray[Any], classes: NDArray[np.intp], noun_count: int) -> Self:
        """Wrap an action head's `logits` (rows, actions), whose `classes` are (actions, 2)."""
        return cls([classes @ (noun_count, 1)] * len(logits), list(logits), has_logits=True)

    def select_rows(self, rows: Sequence[int]) -> Self:
        return replace(
            self, pairs=[self.pairs[row] for row in rows], values=[self.values[row] for row in rows]
        )

    def compute_probabilities(self, row: int) -> NDArray[np.float64]:
        """Return the probabilities of the pairs of `row`, normalised to sum to 1."""
        values = self.values[row].astype(np.float64)
        values = np.exp(values - values.max()) if self.has_logits else values
        return values / float(values.sum())

    def compute_marginal(self, task: Task, verb_count: int, noun_count: int) -> NDArray[np.float64]:
        """Return the marginal probabilities of the classes of `task`: (rows, classes)."""
        task_index = TASKS.index(task)
        marginal = np.empty((len(self.values), (verb_count, noun_count)[task_index]))
        for row, pairs in enumerate(self.pairs):
            labels = np.divmod(pairs, noun_count)[task_index]
            marginal[row] = np.bincount(labels, self.compute_probabilities(row), marginal.shape[1])
        return marginal


def read_actions(
    arrays: Mapping[str, NDArray[Any]],
    ids: Sequence[str],
    verb_count: int,
    noun_count: int,
    path: Path,
) -> ActionScores:
    """Parse `action_output` in the `arrays` of the score file at `path`.

    Raises:
        EpicError: If the scores are not one finite row for each of `ids`, or if the file does not
            specify each column's pair. Tools order columns differently, so no order is assumed.
    """
    try:
        pairs, values = _parse_rows(
            arrays["action_output"], arrays.get("action_classes"), verb_count, noun_count
        )
    except ValueError as error:
        raise EpicError(f"{path}: {error}") from error
    if len(values) != len(ids):
        raise EpicError(
            f"{path}: action_output has {format_count(len(values), 'row')} "
            f"for {format_count(len(ids), 'id')}."
        )
    for segment_id, row in zip(ids, values, strict=True):
        is_numeric = row.ndim == 1 and row.size and row.dtype.kind in "fiu"
        if not (is_numeric and np.isfinite(row.max())):
            raise EpicError(f"{path}: the action scores of {segment_id} are not finite numbers.")
    min_score = min((float(row.min()) for row in values), default=0)
    sums = np.array([row.sum(dtype=np.float64) for row in values])
    # Probabilities that were truncated to the top actions sum to less than 1.
    sums[(sums > 0) & (sums < 1)] = 1
    return ActionScores(pairs, values, not (min_score >= 0 and has_probability_sums(sums)))


def _parse_rows(
    action_output: NDArray[Any],
    action_classes: NDArray[Any] | None,
    verb_count: int,
    noun_count: int,
) -> tuple[list[NDArray[np.intp]], list[NDArray[Any]]]:
    """Return each row's flat pair indices and values.

    `action_output` has a dict for each row, a column for each of `action_classes`, or the shape
    (rows, verb_count, noun_count).
    """
    if not verb_count * noun_count:
        raise ValueError("action_output requires annotations that have both verbs and nouns.")
    if (
        action_output.ndim == 1
        and len(action_output)
        and all(isinstance(row, dict) for row in action_output)
    ):
        # Parse each distinct key once, because many rows repeat it.
        keys = list(dict.fromkeys(key for row in action_output for key in row))
        pair_by_key = dict(
            zip(keys, _parse_pairs(keys, verb_count, noun_count).tolist(), strict=True)
        )
        pairs = [
            _validate_unique_pairs(np.array([pair_by_key[key] for key in row]), noun_count)
            for row in action_output
        ]
        return pairs, [np.array(list(row.values())) for row in action_output]
    if action_output.ndim == 2 and action_classes is not None:
        if action_classes.shape[:1] != action_output.shape[1:]:
            raise ValueError(
                f"action_output has shape {action_output.shape}, but action_classes has shape "
                f"{action_classes.shape}. Provide one pair for each column."
            )
        return [
            _validate_unique_pairs(
                _parse_pairs(action_classes.tolist(), verb_count, noun_count), noun_count
            )
        ] * len(action_output), list(action_output)
    if action_output.shape[1:] == (verb_count, noun_count):
        return [np.arange(verb_count * noun_count)] * len(action_output), list(
            action_output.reshape(-1, verb_count * noun_count)
        )
    raise ValueError(
        f"action_output has shape {action_output.shape}, and the verb and noun of each column are "
        f"unspecified. {_ACTION_CLASSES_HINT} Scores of all pairs may instead be "
        f"(segments, {verb_count}, {noun_count})."
    )


def _parse_pairs(keys: Sequence[Any], verb_count: int, noun_count: int) -> NDArray[np.intp]:
    """Return the flat pair indices of `keys`: class pairs, text such as "3,17", or official ids."""
    if keys and all(isinstance(key, int | np.integer) for key in keys):
        # Smaller integers are ambiguous: they could be indices into an unknown list of actions.
        if noun_count > _OFFICIAL_VERB_STRIDE or max(keys) < max(
            verb_count * noun_count, _OFFICIAL_VERB_STRIDE
        ):
            raise ValueError(
                "the action keys are single integers, which do not identify a (verb, noun) pair. "
                "Specify each action as a pair of class numbers."
            )
        keys = [divmod(int(key), _OFFICIAL_VERB_STRIDE) for key in keys]
    pairs = []
    for key in keys:
        match = re.fullmatch(r"(\d+)(?:\.0)? ?[,:_ ] ?(\d+)(?:\.0)?", _format_key(key))
        if not match or int(match[1]) >= verb_count or int(match[2]) >= noun_count:
            raise ValueError(
                f"the action {key!r} is not a pair of a verb class below {verb_count} and a noun "
                f"class below {noun_count}. Use the annotations' class numbers, the verb first."
            )
        pairs.append(int(match[1]) * noun_count + int(match[2]))
    return np.array(pairs, np.intp)


def _format_key(key: object) -> str:
    return ",".join(map(str, key)) if isinstance(key, list | tuple) else str(key)


def _validate_unique_pairs(pairs: NDArray[np.intp], noun_count: int) -> NDArray[np.intp]:
    """Return `pairs`, or raise ValueError if it contains a duplicate."""
    unique_pairs, counts = np.unique(pairs, return_counts=True)
    if len(unique_pairs) < len(pairs):
        raise ValueError(
            f"action_output contains the pair "
            f"{divmod(int(unique_pairs[counts.argmax()]), noun_count)} twice."
        )
    return pairs
