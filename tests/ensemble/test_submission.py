"""Tests of the EK-100 submission zip, against the challenge's published layout."""

import json
import zipfile

import numpy as np
from scipy.special import log_softmax

from epic_ensemble.actions import Ranking
from epic_ensemble.submission import SplitResults, get_challenge_name, write_submission
from epic_manifests.manifest import load_manifest


def test_write_submission_matches_official_layout(tmp_path):
    manifest = load_manifest("ek100")
    manifest.submission.counts["test"] = 2
    rng = np.random.default_rng(0)
    ids = ["P01_101_0", "P01_101_1"]
    verb_scores, noun_scores = (
        log_softmax(rng.normal(size=(2, class_count)), axis=1) for class_count in (97, 300)
    )
    pairs = np.stack([rng.choice(97 * 300, 100, replace=False) for _ in ids])
    ranking = Ranking(*np.divmod(pairs, 300), -rng.random((2, 100)))
    levels = {"sls_pt": 2, "sls_tl": 4, "sls_td": 3}
    write_submission(
        tmp_path / "a.zip",
        manifest,
        {"test": SplitResults(ids, verb_scores, noun_scores, ranking)},
        levels,
        get_challenge_name(None),
    )
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert archive.namelist() == ["test.json"]
        submission = json.loads(archive.read("test.json"))
    results = submission.pop("results")
    assert submission == {"version": "0.2", "challenge": "action_recognition", **levels}
    assert list(results) == ids
    for row, result in enumerate(results.values()):
        for task, scores in {"verb": verb_scores, "noun": noun_scores}.items():
            assert list(result[task]) == [str(label) for label in range(scores.shape[1])]
            np.testing.assert_allclose(list(result[task].values()), scores[row], rtol=1e-6)
        assert list(result["action"]) == [f"{pair // 300},{pair % 300}" for pair in pairs[row]]
