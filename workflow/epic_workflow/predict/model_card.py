"""Formatting a bundle's README.md as a Hugging Face model card."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from epic_common.stores.runs import RunRecord
from epic_workflow.predict.spec import BundleSpec

CARD_FILE = "README.md"
_TEMPLATE = """---
library_name: epic-actions
pipeline_tag: video-classification
tags: [egocentric, action-recognition]
---

# Action recognition in first-person video

This bundle was exported by epic-actions {version}. It contains no code. To use it, install that
package and pass this directory, or its repository on Hugging Face:

```sh
epic predict video.mp4 --bundle DIRECTORY_OR_REPOSITORY{times}
```

## Models

The prior that re-weights their actions: {prior}.
The pretrained models named here keep their original licences.

```json
{models}
```

## Classes

```json
{classes}
```

## Limits

The bundle predicts only these classes, and may be wrong on videos unlike its training videos.
This card states no accuracy: measure that on your labelled videos.
"""


def format_model_card(spec: BundleSpec, records: Mapping[str, RunRecord]) -> str:
    """Return the model card of the bundle `spec`, whose members have these `records`.

    Names appear as JSON in code blocks, so that Markdown or HTML in them is not rendered.
    """
    has_anticipation = any(record.run.anticipation is not None for record in records.values())
    return _TEMPLATE.format(
        version=version("epic-actions"),
        times=" --at 12.5" if has_anticipation else "",
        prior=spec.prior or "none",
        models=_format_json({name: _describe_run(record) for name, record in records.items()}),
        classes=_format_json({f"{task}s": names for task, names in spec.classes.items()}),
    )


def _describe_run(record: RunRecord) -> dict[str, Any]:
    """Return the heads, fusion, anticipation and pretrained models of `record`."""
    run = record.run
    models = {key: ref.label for key, ref in record.models.items() if ref and ref.label != "own"}
    anticipation = {} if run.anticipation is None else {"anticipation": run.anticipation}
    return {"heads": run.heads, "fusion": run.fusion, **anticipation, **models}


def _format_json(value: object) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False)
