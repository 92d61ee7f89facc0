"""The metadata record of every stored artifact, and the check of whether it is stale."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from epic_common.errors import EpicError
from epic_common.stores.migrations import migrate_record

CODE_REVISION = 3
"""Revision of the code, incremented with each `BugFix`. Release 0.1.0 is 1, and 0.2.0 is 2."""
_IS_STORED_KEY = "stored"


class UnreadableError(EpicError):
    """An error for a stored file that is corrupt, or that epic-actions did not write."""


class BugFix(NamedTuple):
    """A fixed bug that corrupted some artifacts with a code revision below `revision`."""

    revision: int
    description: str


class Record(BaseModel):
    """A file's metadata, serialised as JSON with a format name and a format version."""

    model_config = ConfigDict(frozen=True)

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def to_json(self, exclude: Iterable[str] = ()) -> str:
        """Serialise `FORMAT`, `VERSION` and all fields except those in `exclude`."""
        fields = self.model_dump(mode="json", exclude=set(exclude))
        return json.dumps({"format": self.FORMAT, "version": self.VERSION, **fields})

    @classmethod
    def from_json(cls, text: str, path: Path, extra_fields: Mapping[str, Any] = {}) -> Self:
        """Parse and validate a record.

        Args:
            text: JSON that `to_json` wrote.
            path: File that contains `text`, for error messages.
            extra_fields: Fields that the file stores outside `text`.

        Raises:
            UnreadableError: If `text` is not a valid record of this format.
            EpicError: If its version is newer than `VERSION`.
        """
        try:
            fields = json.loads(text)
            if fields["format"] != cls.FORMAT:
                raise KeyError("format")
            if fields["version"] > cls.VERSION:
                raise EpicError(
                    f"{path} has format version {fields['version']}, but this release supports up "
                    f"to {cls.VERSION}. Upgrade epic-actions."
                )
            return cls.model_validate({**fields, **extra_fields}, context={_IS_STORED_KEY: True})
        except (json.JSONDecodeError, KeyError, TypeError, ValidationError) as error:
            raise UnreadableError(f"{path} is damaged, or is not an {cls.FORMAT} file.") from error


class Artifact(Record):
    """The record of a computed file: its direct inputs, and the code revision that wrote it."""

    VERSION = 2

    code_revision: int = CODE_REVISION

    @property
    def inputs(self) -> dict[str, Any]:
        """Identity of each direct input, by config key or else by a descriptive phrase."""
        raise NotImplementedError

    def get_stale_reasons(
        self, inputs: Mapping[str, Any], fixes: Iterable[BugFix] = ()
    ) -> list[str]:
        """Return the reasons why the artifact is stale, or an empty list if it is up to date.

        Args:
            inputs: Current identity of each input. A key that is not in both `inputs` and
                `self.inputs` is ignored: an earlier release did not record it, or its file has
                been deleted.
            fixes: Bug fixes that apply to these inputs.
        """
        reasons = [
            f"{input_name} changed"
            if " " in input_name
            else f"{input_name} was {recorded_value!r}, is {inputs[input_name]!r}"
            for input_name, recorded_value in self.inputs.items()
            if input_name in inputs and recorded_value != inputs[input_name]
        ]
        return reasons + [
            f"an earlier release {bug_fix.description}"
            for bug_fix in fixes
            if self.code_revision < bug_fix.revision
        ]

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, fields: Any, validation_info: ValidationInfo) -> Any:
        is_stored = (validation_info.context or {}).get(_IS_STORED_KEY) and isinstance(fields, dict)
        return migrate_record(cls.FORMAT, fields) if is_stored else fields
