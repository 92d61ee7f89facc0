"""Splitting of action texts: "cut onion" is a verb and a noun, "step 4" is a single label."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from epic_common.errors import EpicError, format_truncated_list
from epic_manifests.english_verbs import starts_with_verb
from epic_manifests.vocabulary import normalize_label

_PARTICLES = {
    *("apart", "around", "aside", "away", "back", "down", "in", "into", "off", "on", "onto"),
    *("out", "over", "through", "together", "up"),
}
_ORDINAL = re.compile(r"[#№]?\d+([.-]\d+)*[a-z]?|[a-z]\d*|[ivx]+")


def split_actions(
    location_by_text: Mapping[str, str],
    action_mode: str | None,
    verbs: Collection[str],
    notes: list[str],
) -> dict[str, tuple[str, str]] | None:
    """Return the verb and noun of each text, or None if the texts are the labels of one task.

    Args:
        location_by_text: The location of one occurrence of each action text, for error messages.
        action_mode: The value of `data.actions`. If None, it is inferred from the texts.
        verbs: The known verbs, which may have several words.
        notes: Receives the warnings.

    Raises:
        EpicError: If the texts are verb-noun pairs, and one has no noun.
    """
    known_verbs = {normalize_label(verb) for verb in verbs}
    if action_mode == "whole" or (
        not action_mode and all(normalize_label(text) in known_verbs for text in location_by_text)
    ):
        return None
    pairs = {text: _split_action(text, known_verbs) for text in location_by_text}
    has_noun = {
        text: bool(noun) and bool(action_mode or not _ORDINAL.fullmatch(noun.lower()))
        for text, (_, noun) in pairs.items()
    }
    valid_pairs = {
        tuple(map(normalize_label, pairs[text])) for text in location_by_text if has_noun[text]
    }
    if not action_mode and valid_pairs and not _has_verb_evidence(valid_pairs, known_verbs):
        examples = format_truncated_list(
            (repr(text) for text in location_by_text if has_noun[text]), 3
        )
        notes.append(
            f"Labels such as {examples} are read unsplit, as the classes of one task. Set "
            'data.actions to "verb-noun" to split each into a verb and a noun, or to "whole" to '
            "silence this warning."
        )
        return None
    if all(has_noun.values()):
        return pairs
    # Verbs and nouns repeat across pairs, unlike the words of a label such as "nest building".
    has_repeats = any(
        occurrence_count > 1
        for column in zip(*valid_pairs, strict=True)
        for occurrence_count in Counter(column).values()
    )
    if not action_mode and not (has_repeats and 2 * len(valid_pairs) >= len(location_by_text)):
        return None
    invalid_text = next(text for text in location_by_text if not has_noun[text])
    raise EpicError(
        f'{location_by_text[invalid_text]}: {invalid_text!r} is not "verb noun", unlike other '
        'actions. Add a noun, or set data.actions = "whole" to read each text as one class.'
    )


def _has_verb_evidence(pairs: Collection[tuple[str, ...]], verbs: Collection[str]) -> bool:
    """Return whether most `pairs` start with a known verb, or reuse both their verb and noun."""
    verb_counts, noun_counts = map(Counter, zip(*pairs, strict=True))
    verb_count = sum(verb in verbs or _is_english_verb(verb) for verb, _ in pairs)
    recombined_count = sum(verb_counts[verb] > 1 and noun_counts[noun] > 1 for verb, noun in pairs)
    return 2 * max(verb_count, recombined_count) > len(pairs)


def _is_english_verb(verb: str) -> bool:
    return bool(re.fullmatch("[a-z_ -]+", verb)) and starts_with_verb(verb)


def _split_action(text: str, verbs: Collection[str]) -> tuple[str, str]:
    """Split `text` after its longest prefix in `verbs`, or after its first word and particle."""
    words = text.split(" ")
    prefix_lengths = range(min(len(words) - 1, 8), 0, -1)
    verb_length = next(
        (
            word_count
            for word_count in prefix_lengths
            if normalize_label(" ".join(words[:word_count])) in verbs
        ),
        None,
    )
    verb_length = verb_length or 1 + (len(words) > 1 and words[1].lower() in _PARTICLES)
    return " ".join(words[:verb_length]), " ".join(words[verb_length:])
