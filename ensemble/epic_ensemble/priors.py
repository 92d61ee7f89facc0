"""Prior selection and training pair counts, for evaluation, submission and prediction."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress

from epic_common.config import TASKS, Config, Prior, Task
from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import write_text
from epic_common.stores.runs import RunRecord, get_run_directory
from epic_manifests.dataset import count_named_pairs, load_dataset

log = logging.getLogger("epic.ensemble")


def resolve_prior(
    prior: Prior | None, tasks: Collection[Task], member_names: Set[str], action_members: Set[str]
) -> Prior | None:
    """Return `prior`, or None if there are no verb × noun scores to re-weight.

    Args:
        prior: The requested prior.
        tasks: The tasks that the ensemble predicts.
        member_names: The names of all members.
        action_members: The names of the members that have action scores.

    Raises:
        EpicError: If `prior` is "fitted" and some, but not all, members have action scores.
    """
    if prior and len(tasks) == 1:
        log.info("The ensemble predicts only %ss, so re-weighting is skipped.", *tasks)
        return None
    if not (prior and action_members):
        return prior
    names = format_truncated_list(sorted(action_members))
    log.info("These members' action scores hold a prior, so they are not re-weighted: %s.", names)
    if action_members >= member_names:
        return None
    if prior == "fitted":
        raise EpicError(
            f"The fitted prior supports only verb and noun scores, but {names} has "
            "action_output. Use --prior frequency, or remove that member."
        )
    return prior


def select_pair_counts(
    records: Sequence[RunRecord], classes: Mapping[Task, Sequence[str]]
) -> Counter[tuple[int, int]]:
    """Return the training count of each (verb, noun) index pair, from one of `records`.

    Recorded counts keep a finished model's predictions fixed when labels are added. Correcting
    nouns leaves a verb run current but makes its pair counts stale, so the chosen record is the
    one with the highest total count, and then the one whose labels agree best with the others.
    """
    verb_indices, noun_indices = (
        {name: index for index, name in enumerate(classes[task])} for task in TASKS
    )
    label_digests = {(task, record.labels[task]) for record in records for task in record.classes}

    def get_counts(record: RunRecord) -> Counter[tuple[int, int]]:
        pairs = (
            pair for pair in record.pairs if pair[0] in verb_indices and pair[1] in noun_indices
        )
        return +Counter(
            {(verb_indices[verb], noun_indices[noun]): count for verb, noun, count in pairs}
        )

    def compute_priority(record: RunRecord) -> tuple[int, int, int]:
        digest_matches = len(label_digests & record.labels.items())
        # Format version 1 has no digest of the other task's labels, so compare class counts too.
        count_matches = sum(
            _count_classes(record, task) == _count_classes(other_record, task)
            for other_record in records
            for task in other_record.classes
        )
        return get_counts(record).total(), count_matches, digest_matches

    return get_counts(max(records, key=compute_priority))


def _count_classes(record: RunRecord, task: Task) -> Counter[object]:
    """Return the training count of each class of `task`, summed from the pairs in `record`."""
    counts: Counter[object] = Counter()
    for pair in record.pairs:
        counts[pair[TASKS.index(task)]] += pair[2]
    return counts


def add_pair_counts(config: Config, run_name: str, record: RunRecord) -> RunRecord:
    """Return `record` with its pair counts, which runs from release 0.1.0 do not store.

    For such a run they are computed from the annotations, and cached in its `pairs.json`.
    """
    if record.code_revision > 1:
        return record
    path = get_run_directory(config.data.work, run_name).path / "pairs.json"
    cache = json.loads(path.read_bytes()) if path.exists() else {}
    if cache.get("model") != record.identity:
        try:
            dataset = load_dataset(config.data)
            keys = set(record.trained_on)
        except EpicError as error:
            raise EpicError(
                f"{error}\nThe run {run_name!r} is from release 0.1.0, so its pair counts must be "
                "computed from the annotations once. Restore the annotations, or use "
                "--prior none."
            ) from error
        pairs = count_named_pairs(
            dataset,
            (segment for segment in dataset.get_segments(dataset.splits) if segment.key in keys),
        )
        cache = {"model": record.identity, "pairs": pairs}
        if sum(count for *_, count in pairs) == len(record.trained_on):
            with suppress(OSError):  # Prediction must also succeed in a read-only directory.
                write_text(path, json.dumps(cache))
    return record.model_copy(update={"pairs": tuple(map(tuple, cache["pairs"]))})
