import os
import pickle

import numpy as np
import pytest
import torch

from epic_common.errors import EpicError
from epic_ensemble.job import evaluate
from helpers.scores import approximate_metrics, compute_softmax

WRITERS = {
    "a.pkl": lambda content, path: path.write_bytes(pickle.dumps(content)),
    "protocol2.pkl": lambda content, path: path.write_bytes(pickle.dumps(content, 2)),
    "protocol5.pkl": lambda content, path: path.write_bytes(pickle.dumps(content, 5)),
    "official_baseline.pt": lambda content, path: path.write_bytes(pickle.dumps(content)),
    "a.pt": torch.save,
    "before_zip.pt": lambda content, path: torch.save(
        content, path, _use_new_zipfile_serialization=False
    ),
}


def to_rows(arrays):
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


LAYOUTS = {
    "dict": lambda ids, logits: {"narration_id": ids, **logits},
    "list": lambda ids, logits: to_rows({"narration_id": ids, **logits}),
    "lists": lambda ids, logits: to_rows(
        {"narration_id": ids.tolist()} | {key: scores.tolist() for key, scores in logits.items()}
    ),
    "tensors": lambda ids, logits: to_rows(
        {"narration_id": ids.tolist()}
        | {key: [torch.tensor(row) for row in scores] for key, scores in logits.items()}
    ),
    "slowfast": lambda ids, logits: (
        {"narration_id": ids.astype(object)}
        | {key: (10 * compute_softmax(scores)).astype(np.float32) for key, scores in logits.items()}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("file_name", WRITERS)
def test_pickle_layouts_give_same_metrics_as_npz(data, file_name, layout):
    logits = data.generate_logits(1)
    expected = evaluate(data.config(), prior="frequency", scores=data.save_scores(**logits)).metrics
    WRITERS[file_name](LAYOUTS[layout](data.ids, logits), data.folder / file_name)
    assert evaluate(
        data.config(), prior="frequency", scores=[data.folder / file_name]
    ).metrics == approximate_metrics(expected)


def test_evaluate_reads_arrays_pickled_by_numpy_1(data):
    content = pickle.dumps({"narration_id": data.ids, **data.generate_logits(1)}, 2)
    (data.folder / "old.pkl").write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    assert evaluate(data.config(), scores=[data.folder / "old.pkl"]).metrics["verb"]["top1"] > 40


@pytest.mark.parametrize("file_name", [*WRITERS, "a.npz", "nested.pkl"])
def test_evaluate_rejects_pickle_without_executing_its_code(data, file_name):
    class CallPayload:
        def __reduce__(self):
            return os.mkdir, (str(data.folder / "ran"),)

    class StoragePayload:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(CallPayload(), 2),)

    path = data.folder / file_name
    content = {
        "narration_id": np.array([StoragePayload() if "nested" in file_name else CallPayload()])
    }
    np.savez(path, **content) if file_name == "a.npz" else WRITERS.get(file_name, WRITERS["a.pkl"])(
        content, path
    )
    with pytest.raises(EpicError, match="was not loaded"):
        evaluate(data.config(), scores=[path])
    assert not (data.folder / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (pickle.dumps({"verb_output": np.zeros((2, 7))})[:60], "damaged"),
        (pickle.dumps([np.zeros(3)]), "must contain a list of ids"),
        (pickle.dumps([{"uid": 1, "verb_output": [1]}, {"uid": 2}]), "differ in their keys"),
    ],
    ids=["empty", "truncated", "no_ids", "ragged"],
)
def test_evaluate_rejects_malformed_pickle(data, content, message):
    (data.folder / "a.pkl").write_bytes(content)
    with pytest.raises(EpicError, match=message):
        evaluate(data.config(), scores=[data.folder / "a.pkl"])
