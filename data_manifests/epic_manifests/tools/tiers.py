"""Selection of the label tiers, and conversion of their annotations to entries."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from epic_common.config import Column
from epic_common.errors import EpicError, format_suggestion, format_truncated_list
from epic_common.video.ids import normalize_text
from epic_manifests.entries import Entry, Frame
from epic_manifests.timestamps import MAX_HOURS
from epic_manifests.tools.base import Annotation, Export
from epic_manifests.tools.joining import Interval, join_verbs_and_nouns

_STANDARD_NAMES: dict[Column, tuple[tuple[str, ...], ...]] = {
    "verb": (("verb", "verbs"),),
    "noun": (("noun", "nouns"), ("object", "objects")),
    "action": (("action", "actions"),),
}
_MAX_FRAME_RATE = 1000
_COLUMNS_HINT = 'Under [data.columns], set `action`, or `verb` and `noun`, such as action = "{}".'

TiersByRole = dict[Column, set[str]]


def has_standard_name(tier: str) -> bool:
    """Return whether `tier` has a standard name for a tier of verbs, nouns or actions."""
    return any(_match_standard_tiers(role, [normalize_text(tier)]) for role in _STANDARD_NAMES)


def is_configured_tier(tier: str, export: Export) -> bool:
    """Return whether `data.columns` names `tier` for verbs, nouns or actions."""
    return any(
        _match_tiers(export.config.columns.get(role, ()), [normalize_text(tier)])
        for role in _STANDARD_NAMES
    )


def is_label_tier(tier: str, export: Export) -> bool:
    """Return whether `tier` has a standard name, or `data.columns` names it."""
    return has_standard_name(tier) or is_configured_tier(tier, export)


def create_entries(export: Export) -> list[Entry]:
    """Return the entries of the selected tiers. Record errors and skipped items in `export`."""
    used_tiers = {annotation.tier for annotation in export.annotations if annotation.text}
    selection, inferred_tier = _select_tiers(export, used_tiers) if used_tiers else ({}, "")
    intervals_by_role: dict[Column, list[Interval]] = {role: [] for role in selection}
    role_by_tier = {tier: role for role, tiers in selection.items() for tier in tiers}
    for annotation in export.annotations:
        if annotation.tier not in role_by_tier:
            if annotation.text:
                export.skipped["annotation", f"on the tier {annotation.tier!r}"].append(
                    annotation.location
                )
        elif not annotation.text:
            export.skipped["annotation", "with no text"].append(annotation.location)
        else:
            with export.collect_errors(annotation.location):
                if (interval := _validate_span(annotation)).stop > interval.start:
                    intervals_by_role[role_by_tier[annotation.tier]].append(interval)
                else:
                    export.skipped["point event", ""].append(annotation.location)
    labelled_intervals: Iterable[tuple[Interval, dict[str, str]]]
    if len(selection) == 2:
        labelled_intervals = (
            (verb, {"verb": verb.annotation.text, "noun": noun.text} | _get_participant_cells(noun))
            for verb, noun in join_verbs_and_nouns(
                intervals_by_role["verb"], intervals_by_role["noun"], export
            )
        )
    else:
        labelled_intervals = (
            (interval, {role: interval.annotation.text})
            for role in intervals_by_role
            for interval in intervals_by_role[role]
        )
    tier_cells = {"tier": inferred_tier} if inferred_tier else {}
    return [
        _create_entry(interval, cells | tier_cells | export.common_cells)
        for interval, cells in labelled_intervals
    ]


def _create_entry(interval: Interval, cells: dict[str, str]) -> Entry:
    annotation = interval.annotation
    optional_cells = {
        "participant_id": annotation.participant,
        "rater": annotation.rater,
        "split": annotation.split,
    }
    cells = cells | {name: text for name, text in optional_cells.items() if text}
    return Entry(
        annotation.location,
        annotation.media,
        interval.span,
        cells,
        (annotation.tier, *annotation.source),
    )


def check_inferred_tiers(path_by_tier: Mapping[str, Path]) -> None:
    """Raise `EpicError` if the files' labels are on different tiers.

    `path_by_tier` maps each inferred tier to one file, and "" to a file with no inferred tier.
    """
    if len(path_by_tier) > 1:
        descriptions = (
            f"{path} has only the tier {tier!r}"
            if tier
            else f"{path} has tiers that are selected by name"
            for tier, path in sorted(path_by_tier.items(), reverse=True)
        )
        raise EpicError(
            f"The files' labels are on different tiers: {format_truncated_list(descriptions)}. "
            f"{_COLUMNS_HINT.format(max(path_by_tier))} Use a list to select several tiers."
        )


def _get_participant_cells(annotation: Annotation) -> dict[str, str]:
    return {"participant_id": annotation.participant} if annotation.participant else {}


def _validate_span(annotation: Annotation) -> Interval:
    """Return `annotation` with numeric times, or raise `ValueError` if its span is invalid."""
    if isinstance(annotation.span, str):
        raise ValueError(annotation.span)
    for time in annotation.span:
        value, rate = time[:2] if isinstance(time, Frame) else (time, 1)
        if not 0 <= value <= MAX_HOURS * 3600 * (rate or _MAX_FRAME_RATE):
            raise ValueError(f"the times must be between 0 and {MAX_HOURS} hours")
    start, stop = (
        time.number / (time.rate or 1) if isinstance(time, Frame) else time
        for time in annotation.span
    )
    if stop < start:
        raise ValueError(f"the stop time ({stop:g}) is before the start time ({start:g})")
    return Interval(start, stop, annotation.span, annotation)


def _match_tiers(names: Iterable[str], tiers: Iterable[str]) -> set[str]:
    """Return the `tiers` that match `names`. `verb` also matches `Verb` and ELAN's `verb@P1`."""
    keys = {normalize_text(name).casefold() for name in names}
    return {
        tier
        for tier in tiers
        if keys & {tier.casefold(), tier.casefold().partition("@")[0].strip()}
    }


def _match_standard_tiers(role: Column, tiers: Iterable[str]) -> set[str]:
    """Return the `tiers` that match the first group of standard names for `role` with any match."""
    return next(
        filter(None, (_match_tiers(names, tiers) for names in _STANDARD_NAMES[role])), set()
    )


def _select_tiers(export: Export, used_tiers: set[str]) -> tuple[TiersByRole, str]:
    """Return the tiers of each role, and the name of the inferred tier, or "" if there is none.

    A tier is inferred if it is the only one in `used_tiers`, the non-empty tiers, and is not
    `export.main_tier`. A missing configured tier or an ambiguous selection raises `EpicError`.
    """
    tier_list = format_truncated_list(map(repr, sorted(used_tiers)), 12)
    columns = {} if export.has_fixed_tiers else export.config.columns
    configured_names = {role: names for role in _STANDARD_NAMES if (names := columns.get(role))}
    matched_tiers = {
        role: _match_tiers(names, export.tiers) for role, names in configured_names.items()
    }
    if matched_tiers.get("action") and not (matched_tiers.get("verb") or matched_tiers.get("noun")):
        return {"action": matched_tiers["action"]}, ""
    if len(matched_tiers) > 1:
        matched_tiers.pop("action", None)
    for role, tiers in matched_tiers.items():
        if not tiers:
            raise EpicError(
                f"{export.path} has no tier "
                f"{format_truncated_list(map(repr, configured_names[role]))}, "
                f"which data.columns.{role} names. Its annotations are on {tier_list}."
                + format_suggestion(configured_names[role][0], used_tiers)
            )
    unassigned_tiers = used_tiers.difference(*matched_tiers.values())
    verbs = matched_tiers.get("verb") or _match_standard_tiers("verb", unassigned_tiers)
    nouns = matched_tiers.get("noun") or _match_standard_tiers("noun", unassigned_tiers)
    if verbs & nouns:
        raise EpicError(
            f"{export.path}: data.columns names the tier {min(verbs & nouns)!r} for both verb and "
            "noun. If its texts contain both, set data.columns.action to that tier instead."
        )
    if nouns and not verbs and not matched_tiers:
        verbs = unassigned_tiers & {export.main_tier}
    selection: TiersByRole = {"verb": verbs, "noun": nouns}
    if matched_tiers or (verbs and nouns) or used_tiers in (verbs, nouns):
        return {role: tiers for role, tiers in selection.items() if tiers}, ""
    if not (verbs or nouns):
        if actions := _match_standard_tiers("action", used_tiers):
            return {"action": actions}, ""
        # If a standard tier such as `verb` is empty, the only non-empty one is probably comments.
        if len(used_tiers) == 1 and not any(map(has_standard_name, export.tiers)):
            return {"action": used_tiers}, "" if export.main_tier in used_tiers else min(used_tiers)
    example_tier = export.main_tier if export.main_tier in used_tiers else min(used_tiers)
    raise EpicError(
        f"{export.path} has annotations on {tier_list}, so the label tier is ambiguous. "
        + _COLUMNS_HINT.format(example_tier)
    )
