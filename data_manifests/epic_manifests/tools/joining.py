"""The join of verb annotations with noun annotations that are on different tiers."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from epic_common.errors import format_truncated_list
from epic_manifests.tools.base import Annotation, Export, Span
from epic_manifests.vocabulary import split_words

# Fractions of the shorter span. An overlap within the tolerance is an imprecise boundary.
_OVERLAP_TOLERANCE = 1 / 3
_MIN_MATCH_OVERLAP = 1 / 2
# The limit on candidate nouns for each verb, which keeps the running time linear.
_MAX_CANDIDATES = 64


class Interval(NamedTuple):
    """An annotation whose span is valid, with numeric bounds.

    `start` and `stop` are in seconds, or in frames if the frame rate is unknown.
    """

    start: float
    stop: float
    span: Span
    annotation: Annotation


def join_verbs_and_nouns(
    verbs: list[Interval], nouns: list[Interval], export: Export
) -> Iterator[tuple[Interval, Annotation]]:
    """Yield each verb with the noun that the tool links to it, or else the one that overlaps it.

    A verb with no noun or several is recorded in `export.errors`. An unlinked noun that matches no
    verb is recorded in `export.skipped`.
    """
    nouns_by_verb: dict[Interval, list[Interval]] = {}
    for group_verbs, group_nouns in _group_annotations(verbs, nouns):
        nouns_by_link: dict[str, list[Interval]] = {
            verb.annotation.link: [] for verb in group_verbs if verb.annotation.link
        }
        unlinked_nouns: list[Interval] = []
        for noun in group_nouns:
            nouns_by_link.get(noun.annotation.link, unlinked_nouns).append(noun)
        time_matches = dict(
            _match_by_time(
                [verb for verb in group_verbs if not nouns_by_link.get(verb.annotation.link)],
                unlinked_nouns,
            )
        )
        nouns_by_verb.update(
            (verb, nouns_by_link.get(verb.annotation.link, [])[:_MAX_CANDIDATES])
            for verb in group_verbs
        )
        nouns_by_verb.update(time_matches)
        matched_nouns = {noun for matches in time_matches.values() for noun in matches}
        for noun in unlinked_nouns:
            if noun not in matched_nouns:
                export.skipped["noun", "with no verb"].append(noun.annotation.location)
    for verb in verbs:
        with export.collect_errors(verb.annotation.location):
            matches = list(
                {noun.annotation.text.casefold(): noun for noun in nouns_by_verb[verb]}.values()
            )
            if not matches:
                raise ValueError(f"the verb {verb.annotation.text!r} has no noun; add a noun")
            if len(matches) > 1:
                texts = format_truncated_list(repr(noun.annotation.text) for noun in matches)
                raise ValueError(
                    f"the verb {verb.annotation.text!r} has the nouns {texts}; split the segment, "
                    "or keep one noun"
                )
            yield verb, matches[0].annotation


def _group_annotations(
    verbs: list[Interval], nouns: list[Interval]
) -> Iterable[tuple[list[Interval], list[Interval]]]:
    """Group `verbs` and `nouns` by video, participant and the tier name tokens that both use."""
    tokens = [
        {
            tier: frozenset(split_words(tier))
            for tier in {interval.annotation.tier for interval in annotations}
        }
        for annotations in (verbs, nouns)
    ]
    # One noun tier may apply to both hands, unless its name specifies one of them.
    shared_tokens = frozenset().union(*tokens[0].values()) & frozenset().union(*tokens[1].values())
    has_participants = all(interval.annotation.participant for interval in verbs + nouns)
    groups: dict[Hashable, tuple[list[Interval], list[Interval]]] = defaultdict(lambda: ([], []))
    for role_index, annotations in enumerate((verbs, nouns)):
        for interval in annotations:
            group_tokens = tokens[role_index][interval.annotation.tier] & shared_tokens
            groups[
                interval.annotation.media,
                has_participants and interval.annotation.participant,
                group_tokens,
            ][role_index].append(interval)
    return groups.values()


def _match_by_time(
    verbs: list[Interval], nouns: list[Interval]
) -> Iterator[tuple[Interval, list[Interval]]]:
    """Yield each verb with the nouns that have its exact span, or else with those that overlap it.

    An overlap must exceed `_OVERLAP_TOLERANCE`, and a single one must reach `_MIN_MATCH_OVERLAP`.
    """
    nouns_by_span = defaultdict(list)
    for noun in nouns:
        nouns_by_span[noun.start, noun.stop].append(noun)
    nouns = sorted(nouns, key=lambda noun: noun.start)
    active_heap: list[tuple[float, int]] = []  # The (stop, index) of each noun that has started.
    next_index = 0
    for verb in sorted(verbs, key=lambda verb: verb.start):
        while next_index < len(nouns) and nouns[next_index].start <= verb.start:
            heapq.heappush(active_heap, (nouns[next_index].stop, next_index))
            next_index += 1
        while active_heap and active_heap[0][0] <= verb.start:
            heapq.heappop(active_heap)
        if exact_matches := nouns_by_span.get((verb.start, verb.stop)):
            yield verb, exact_matches[:_MAX_CANDIDATES]
            continue
        candidates = [nouns[index] for _, index in active_heap[:_MAX_CANDIDATES]]
        for index in range(next_index, min(next_index + _MAX_CANDIDATES, len(nouns))):
            if nouns[index].start >= verb.stop:
                break
            candidates.append(nouns[index])
        matches = [
            noun
            for noun in candidates
            if _compute_overlap_fraction(verb, noun) > _OVERLAP_TOLERANCE
        ]
        has_sufficient_overlap = len(matches) > 1 or any(
            _compute_overlap_fraction(verb, noun) >= _MIN_MATCH_OVERLAP for noun in matches
        )
        yield verb, matches if has_sufficient_overlap else []


def _compute_overlap_fraction(first_interval: Interval, second_interval: Interval) -> float:
    """Return the length of the spans' intersection as a fraction of the shorter span."""
    intersection = min(first_interval.stop, second_interval.stop) - max(
        first_interval.start, second_interval.start
    )
    return intersection / min(
        first_interval.stop - first_interval.start, second_interval.stop - second_interval.start
    )
