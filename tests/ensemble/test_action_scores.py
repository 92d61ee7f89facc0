"""Tests of score files with `action_output`, against dense (segments, verbs, nouns) arrays."""

import csv
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

from epic_common.errors import EpicError
from epic_ensemble.job import evaluate
from epic_manifests.dataset import load_dataset
from helpers.projects import HEADER, Project
from helpers.scores import NOUN_COUNT, VERB_COUNT, compute_softmax

PAIRS = np.random.default_rng(0).permutation(list(np.ndindex(VERB_COUNT, NOUN_COUNT)))


def generate_joint_scores(project, seed):
    """Return seeded action probabilities for `val`: (200, verbs, nouns)."""
    logits = np.random.default_rng(seed).normal(size=(200, VERB_COUNT, NOUN_COUNT))
    logits[np.arange(200), *project.pairs["val"].T] += 2.5
    return compute_softmax(logits.reshape(200, -1)).reshape(logits.shape)


def truncate_scores(dense_scores, top_count):
    """Return each row's `top_count` highest `dense_scores` only, unnormalised and normalised."""
    truncated_scores = dense_scores * (
        dense_scores >= np.sort(dense_scores.reshape(200, -1))[:, -top_count, None, None]
    )
    return truncated_scores, truncated_scores / truncated_scores.sum(axis=(1, 2), keepdims=True)


def to_pair_dicts(dense_scores, make_key=lambda verb, noun: (verb, noun)):
    """Convert `dense_scores` to a dict per row of non-zero scores by `make_key(verb, noun)`."""
    return [
        {make_key(verb, noun): row[verb, noun] for verb, noun in PAIRS.tolist() if row[verb, noun]}
        for row in dense_scores
    ]


def to_columns(dense_scores):
    """Convert `dense_scores` to (200, pairs), with the columns in the order of `PAIRS`."""
    return dense_scores[:, *PAIRS.T]


def write_score_file(project, content, file_name="a.pkl"):
    """Write `content` with its rows reversed, in the format that `file_name` implies."""
    content = {"narration_id": project.ids} | content
    content = {
        key: value if key == "action_classes" or type(value) is dict else value[::-1]
        for key, value in content.items()
    }
    path = project.folder / file_name
    if file_name == "rows.pkl":
        content = [
            dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)
        ]
    if file_name.endswith(".npz"):
        np.savez(path, **content)
    else:
        torch.save(content, path) if file_name.endswith(".pt") else path.write_bytes(
            pickle.dumps(content)
        )
    return path


def assert_matches_dense(project, result, dense_scores, verb_scores=None):
    """Assert that `result` matches `dense_scores`, and `verb_scores` or else its marginals."""
    flat_scores = dense_scores.reshape(200, -1)
    targets = project.pairs["val"] @ [NOUN_COUNT, 1]
    hits = np.argsort(-flat_scores) == targets[:, None]
    for rank in (1, 5):
        assert result.metrics["action"][f"top{rank}"] == pytest.approx(hits[:, :rank].sum() / 2)
    rows = list(csv.DictReader(result.predictions.read_text().splitlines()))
    assert [(row["action_verb"], row["action_noun"]) for row in rows] == [
        (f"v{pair // NOUN_COUNT}", f"n{pair % NOUN_COUNT}") for pair in flat_scores.argmax(axis=1)
    ]
    expected = {
        "action": flat_scores,
        "verb": dense_scores.sum(axis=2),
        "noun": dense_scores.sum(axis=1),
    }
    for target, scores in (
        expected if verb_scores is None else {"action": flat_scores, "verb": verb_scores}
    ).items():
        assert [float(row[f"{target}_score"]) for row in rows] == pytest.approx(
            scores.max(1), abs=2e-5
        )


LAYOUTS = {
    "all pairs": ("a.npz", lambda dense_scores: {"action_output": np.log(dense_scores) + 3}),
    "table": (
        "a.npz",
        lambda dense_scores: {
            "action_output": 10 * to_columns(dense_scores),
            "action_classes": PAIRS,
        },
    ),
    "tensors": (
        "a.pt",
        lambda dense_scores: {
            "action_output": [torch.tensor(row).float().log() for row in to_columns(dense_scores)],
            "action_classes": torch.tensor(PAIRS),
        },
    ),
    "text table": (
        "a.pkl",
        lambda dense_scores: {
            "action_output": to_columns(dense_scores),
            "action_classes": [f"{verb}:{noun}" for verb, noun in PAIRS],
        },
    ),
    "dicts": ("a.pkl", lambda dense_scores: {"action_output": to_pair_dicts(dense_scores)}),
    "text keys": (
        "rows.pkl",
        lambda dense_scores: {"action_output": to_pair_dicts(dense_scores, "{},{}".format)},
    ),
    "official ids": (
        "a.pt",
        lambda dense_scores: {
            "action_output": to_pair_dicts(dense_scores, lambda verb, noun: 1000 * verb + noun)
        },
    ),
    "one dict": (
        "a.pkl",
        lambda dense_scores: {
            "action_output": {(verb, noun): dense_scores[::-1, verb, noun] for verb, noun in PAIRS}
        },
    ),
    "table in rows": (
        "rows.pkl",
        lambda dense_scores: {
            "action_output": to_columns(dense_scores),
            "action_classes": [PAIRS] * 200,
        },
    ),
    "per-row tables": (
        "rows.pkl",
        lambda dense_scores: {
            "action_output": [
                np.roll(row, shift) for shift, row in enumerate(to_columns(dense_scores))
            ],
            "action_classes": [np.roll(PAIRS, shift, axis=0) for shift in range(200)][::-1],
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluate_derives_verbs_and_nouns_from_action_scores(data, layout):
    file_name, create_content = LAYOUTS[layout]
    dense_scores = generate_joint_scores(data, 1)
    assert_matches_dense(
        data,
        evaluate(
            data.config(), scores=[write_score_file(data, create_content(dense_scores), file_name)]
        ),
        dense_scores,
    )


@pytest.mark.parametrize("prior", [None, "frequency", "fitted"])
def test_evaluate_keeps_file_verb_scores_and_skips_prior_for_action_scores(data, prior):
    dense_scores = generate_joint_scores(data, 1)
    logits = data.generate_logits(2)
    path = write_score_file(data, {"action_output": dense_scores, **logits})
    result = evaluate(data.config(), prior=prior, scores=[path])
    assert_matches_dense(data, result, dense_scores, compute_softmax(logits["verb_output"]))
    assert (result.prior, result.members["action"]) == (None, {str(path): 1})


@pytest.mark.parametrize("prior", [None, "frequency", "conditional"])
@pytest.mark.parametrize("top_count", [1, 3, 20])
def test_fusion_averages_members_and_reweights_only_verb_noun_product(data, prior, top_count):
    dense_scores = generate_joint_scores(data, 1)
    truncated_scores, normalised_scores = truncate_scores(generate_joint_scores(data, 2), top_count)
    files = [
        write_score_file(data, {"action_output": dense_scores}, "a.npz"),
        write_score_file(data, {"action_output": to_pair_dicts(truncated_scores)}),
    ]
    data.add_run("v", "verb", 3), data.add_run("n", "noun", 3)
    verb_scores, noun_scores = map(compute_softmax, data.generate_logits(3).values())
    counts = np.zeros((VERB_COUNT, NOUN_COUNT))
    np.add.at(counts, tuple(data.pairs["train"].T), 1)
    prior_weights = {
        None: 1,
        "frequency": counts,
        "conditional": counts / counts.sum(1, keepdims=True),
    }[prior]
    product = prior_weights * verb_scores[:, :, None] * noun_scores[:, None]
    product /= product.sum(axis=(1, 2), keepdims=True)
    result = evaluate(data.config(), prior=prior, scores=files, runs={"v": 4, "n": 2})
    fused_verbs = ((dense_scores + normalised_scores).sum(axis=2) + 4 * verb_scores) / 6
    assert_matches_dense(
        data, result, (dense_scores + normalised_scores + 3 * product) / 5, fused_verbs
    )
    with pytest.raises(EpicError, match="Use --prior frequency"):
        evaluate(data.config(), prior="fitted", scores=files, runs={"v": 1})


def test_verb_only_member_uses_noun_marginal_of_action_scores(data):
    dense_scores = generate_joint_scores(data, 1)
    logits = data.generate_logits(2)["verb_output"]
    files = [
        write_score_file(data, {"action_output": dense_scores}),
        *data.save_scores(verb_output=logits),
    ]
    product = compute_softmax(logits)[:, :, None] * dense_scores.sum(axis=1)[:, None]
    fused_verbs = (dense_scores.sum(axis=2) + compute_softmax(logits)) / 2
    assert_matches_dense(
        data, evaluate(data.config(), scores=files), (dense_scores + product / 2) / 1.5, fused_verbs
    )


@pytest.mark.parametrize(
    ("scores", "action_classes", "message"),
    [
        (np.ones((200, 20)), None, "Add action_classes"),
        (np.ones((200, VERB_COUNT * NOUN_COUNT)), None, r"may instead be \(segments, 7, 9\)"),
        (np.ones((200, NOUN_COUNT, VERB_COUNT)), None, "each column are unspecified"),
        (np.ones((200, 20)), PAIRS, "one pair for each column"),
        (np.ones((200, 63)), PAIRS[:, ::-1], "the verb first"),
        (np.ones((200, 63)), PAIRS - 1, "is not a pair"),
        (np.ones((200, 2)), [(1, 2), (1, 2)], r"\(1, 2\) twice"),
        (np.ones((200, 5)), np.arange(5), "single integers"),
        ([{3: 0.5, 4: 0.5}] * 200, None, "single integers"),
        ([{"cut onion": 1}] * 200, None, "is not a pair"),
        ([{(1, 2): "high"}] * 200, None, "not finite numbers"),
        ([{}] * 200, None, "not finite numbers"),
        (np.full((200, VERB_COUNT, NOUN_COUNT), np.nan), None, "not finite numbers"),
        (np.ones((3, VERB_COUNT, NOUN_COUNT)), None, "3 rows for 200 ids"),
    ],
)
def test_evaluate_rejects_malformed_action_scores(data, scores, action_classes, message):
    content = {"action_output": scores} | (
        {} if action_classes is None else {"action_classes": action_classes}
    )
    with pytest.raises(EpicError, match=message):
        evaluate(data.config(), scores=[write_score_file(data, content | data.generate_logits(1))])


def test_report_shows_action_member_and_accuracy(data):
    path = write_score_file(data, {"action_output": generate_joint_scores(data, 1)})
    assert data.invoke("epic", "report", "--scores", path).exit_code == 0
    top1 = (
        generate_joint_scores(data, 1).reshape(200, -1).argmax(1)
        == data.pairs["val"] @ [NOUN_COUNT, 1]
    ).sum() / 2
    page = (data.work / "report.html").read_text()
    assert f"action top-1 <strong>{top1:.1f}" in page
    assert "Actions from a.pkl." in page


def test_sparse_action_scores_do_not_allocate_all_pairs(data):
    for split in ("train", "val"):
        rows = [f"{split}{row},{split},{row},{row + 1},v{row:03},n{row:03}" for row in range(400)]
        (data.folder / f"{split}.csv").write_text("\n".join([f"{HEADER},verb,noun", *rows]))
    ids = [f"val{row}" for row in range(400)]
    action_classes = np.c_[:400, :400]
    files = data.save_scores(
        narration_id=ids, action_output=np.eye(400), action_classes=action_classes
    )
    tracemalloc.start()
    result = evaluate(data.config(), scores=files)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.metrics["action"]["top1"] == 100
    assert peak_bytes < 400**3 * 4 / 8


@pytest.mark.slow
def test_submission_ranks_scored_actions_before_unscored_pairs(shared, tmp_path):
    (tmp_path / "epic.toml").write_text(
        f'[data]\ndataset = "ek100"\nannotations = "{shared / "epic/ek100"}"\n'
    )
    project = Project(tmp_path)
    action_classes = np.c_[:30, 100:130]
    ids = [segment.id for segment in load_dataset(project.config().data).get_split("test")]
    scores = np.random.default_rng(0).normal(size=(len(ids), 30))
    np.savez(
        tmp_path / "a.npz", narration_id=ids, action_output=scores, action_classes=action_classes
    )
    options = ["--reweight", "--scores", tmp_path / "a.npz", "--submission", tmp_path / "a.zip"]
    assert "no prior" in project.invoke("epic-ensemble", *options).stdout
    results = json.loads(zipfile.ZipFile(tmp_path / "a.zip").read("test.json"))["results"]
    for row in range(0, len(ids), 997):
        action_scores = results[ids[row]]["action"]
        ranked_actions = sorted(action_scores, key=action_scores.get, reverse=True)
        assert len(ranked_actions) == 100
        assert ranked_actions[:30] == [f"{verb},{verb + 100}" for verb in np.argsort(-scores[row])]
