"""The exception for user errors, and helpers that format its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class EpicError(Exception):
    """An error in the input or setup. The message names the file, the value and the fix."""


class ErrorCollector(list[str]):
    """A list of error messages that are collected and then raised as one `EpicError`."""

    @contextmanager
    def collect_errors(self, prefix: str = "") -> Iterator[None]:
        """Catch an `EpicError` or `OSError`, and append `prefix` plus its message if it is new."""
        try:
            yield
        except (EpicError, OSError) as error:
            if (message := f"{prefix}{error}") not in self:
                self.append(message)

    def raise_if_errors(self) -> None:
        """Raise one `EpicError` with all collected messages, if there are any."""
        if self:
            raise EpicError("\n".join(self))


@contextmanager
def wrap_load_errors(code_name: str) -> Iterator[None]:
    """Convert any exception from loading the user's code `code_name` into an `EpicError`."""
    try:
        yield
    except EpicError:
        raise
    except Exception as error:
        raise EpicError(f"{code_name} failed to load: {error!r}") from error


def format_truncated_list(names: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the others."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` with the inflected `noun`: "1 video", "1,200 videos" or "2 classes"."""
    suffix = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{suffix}"


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence suggesting the closest of `choices` to `name`, or "" if none is close."""
    matches = get_close_matches(name, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def raise_errors(heading: str, errors: list[str], max_count: int = 20) -> None:
    """Raise one `EpicError` that lists up to `max_count` of `errors`, unless there are none."""
    if errors:
        overflow_lines = (
            [f"... and {len(errors) - max_count} more"] if len(errors) > max_count else []
        )
        raise EpicError("\n  ".join([heading, *errors[:max_count], *overflow_lines]))


def check_known_names(setting: str, names: set[str], known_names: set[str], reason: str) -> None:
    """Raise `EpicError` if `setting` has `names` outside `known_names`.

    `reason` ends the message.
    """
    if unknown_names := sorted(names - known_names):
        raise EpicError(
            f"{setting} contains {format_truncated_list(unknown_names)}, which {reason}."
            + format_suggestion(unknown_names[0], known_names)
        )
