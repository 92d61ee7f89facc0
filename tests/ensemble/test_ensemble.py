import csv
import json
import zipfile
from collections import Counter
from unittest.mock import ANY

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_ensemble.actions import create_count_prior, rank_actions
from epic_ensemble.job import evaluate, submit
from epic_manifests.dataset import load_dataset
from helpers.scores import (
    NOUN_COUNT,
    VERB_COUNT,
    LabelledProject,
    approximate_metrics,
    compute_softmax,
)


def create_dense_prior(pairs, verb_count, noun_count, prior_kind="frequency"):
    counts = np.zeros((verb_count, noun_count))
    np.add.at(counts, tuple(np.transpose(pairs)), 1)
    return counts / (
        counts.sum() if prior_kind == "frequency" else counts.sum(1, keepdims=True).clip(1)
    )


@given(
    st.integers(0, 999), st.integers(1, 12), st.integers(1, 12), st.integers(1, 40),
    st.integers(1, 100), st.sampled_from([None, "frequency", "conditional"]),
)  # fmt: skip
def test_rank_actions_matches_dense_product(
    seed, verb_count, noun_count, segment_count, rank_count, prior_kind
):
    rng = np.random.default_rng(seed)
    verb_scores = compute_softmax(rng.normal(0, 3, (4, verb_count)))
    noun_scores = compute_softmax(rng.normal(0, 3, (4, noun_count)))
    pairs = rng.integers([verb_count, noun_count], size=(segment_count, 2)).tolist()
    prior = prior_kind and create_count_prior(Counter(map(tuple, pairs)), prior_kind)
    ranking = rank_actions(np.log(verb_scores), np.log(noun_scores), prior, rank_count)
    prior_weights = (
        create_dense_prior(pairs, verb_count, noun_count, prior_kind) if prior_kind else 1
    )
    for row in range(4):
        product = np.outer(verb_scores[row], noun_scores[row])
        joint_scores = (prior_weights * product / (prior_weights * product).sum()).ravel()
        order = np.lexsort((-product.ravel(), -joint_scores))[:rank_count]
        assert (ranking.verbs[row] * noun_count + ranking.nouns[row]).tolist() == order.tolist()
        is_seen = joint_scores[order] > 0
        np.testing.assert_allclose(
            np.exp(ranking.scores[row, is_seen]), joint_scores[order][is_seen], rtol=1e-6
        )
        assert np.isfinite(ranking.scores[row]).all()
        assert (np.diff(ranking.scores[row]) <= 0).all()


def compute_expected_metrics(scores, targets):
    """Return the expected top-k accuracies. test_class_metrics.py covers the other metrics."""
    ranks = (scores > scores[np.arange(len(targets)), targets][:, None]).sum(axis=1)
    return {
        "top1": pytest.approx(100 * np.mean(ranks < 1)),
        "top5": pytest.approx(100 * np.mean(ranks < 5)),
        **dict.fromkeys(("mean_class_accuracy", "macro_f1", "ece"), ANY),
    }


def test_weighted_fusion_and_reweighting_match_numpy(data):
    for name, task, seed in [("rgb", "verb", 1), ("flow", "verb", 2), ("objects", "noun", 3)]:
        data.add_run(name, task, seed)
    data.append("epic.toml", "[ensemble]\nverb = { rgb = 3, flow = 1 }")
    result = json.loads(data.invoke("epic-ensemble", "--reweight", "--json").stdout)
    verb_scores = 0.75 * compute_softmax(
        data.generate_logits(1)["verb_output"]
    ) + 0.25 * compute_softmax(data.generate_logits(2)["verb_output"])
    noun_scores = compute_softmax(data.generate_logits(3)["noun_output"])
    joint_scores = verb_scores[:, :, None] * noun_scores[:, None]
    verbs, nouns = data.pairs["val"].T
    weighted_scores = joint_scores * create_dense_prior(data.pairs["train"], VERB_COUNT, NOUN_COUNT)
    assert (result["verb"], result["noun"]) == (
        compute_expected_metrics(verb_scores, verbs),
        compute_expected_metrics(noun_scores, nouns),
    )
    assert result["action"] == compute_expected_metrics(
        weighted_scores.reshape(200, -1), verbs * NOUN_COUNT + nouns
    )
    assert result["without_reweighting"]["action"] == compute_expected_metrics(
        joint_scores.reshape(200, -1), verbs * NOUN_COUNT + nouns
    )
    assert result["action"]["top1"] > result["without_reweighting"]["action"]["top1"]
    with (data.work / "ensemble/val_predictions.csv").open() as file:
        table = [
            (row["action_verb"], row["action_noun"], row["true_noun"])
            for row in csv.DictReader(file)
        ]
    top_pairs = weighted_scores.reshape(200, -1).argmax(axis=1)
    assert table == [
        (f"v{pair // NOUN_COUNT}", f"n{pair % NOUN_COUNT}", f"n{noun}")
        for pair, noun in zip(top_pairs, nouns, strict=True)
    ]
    lines = data.invoke("epic-ensemble", "--reweight").stdout.splitlines()
    expected_cells = [
        f"{metrics['action']['top1']:.2f}" for metrics in (result["without_reweighting"], result)
    ]
    assert ["action", "top-1", *expected_cells] in [line.split() for line in lines]


@pytest.mark.parametrize(
    "transform",
    [
        compute_softmax,
        lambda logits: np.log(compute_softmax(logits)),
        lambda logits: logits + 50,
        lambda logits: (compute_softmax(logits) * 10).astype(np.float32),
        lambda logits: compute_softmax(logits) * np.arange(1, 201)[:, None],
    ],
)
def test_metrics_are_invariant_to_score_representation(data, transform):
    logits = data.generate_logits(1)
    order = np.random.default_rng(0).permutation(200)
    expected = evaluate(data.config(), prior="frequency", scores=data.save_scores(**logits)).metrics
    transformed_scores = {key: transform(value)[order] for key, value in logits.items()}
    paths = data.save_scores(narration_id=data.ids[order], **transformed_scores)
    assert evaluate(data.config(), prior="frequency", scores=paths).metrics == approximate_metrics(
        expected
    )


@given(st.permutations(range(200)), st.permutations(range(200)))
@settings(max_examples=15)
def test_scores_are_matched_by_id_regardless_of_row_order(tmp_path_factory, verb_order, noun_order):
    project = LabelledProject(tmp_path_factory.mktemp("order"))
    logits = project.generate_logits(1)
    paths = []
    for key, order in {"verb_output": verb_order, "noun_output": noun_order}.items():
        paths.append(project.folder / f"{key}.npz")
        np.savez(paths[-1], narration_id=project.ids[order], **{key: logits[key][order]})
    header, *rows = (project.folder / "val.csv").read_text().splitlines()
    (project.folder / "val.csv").write_text(
        "\n".join([header, *(rows[index] for index in noun_order[::-1])])
    )
    table = evaluate(project.config(), scores=paths).predictions.read_text().splitlines()
    actual = {row["narration_id"]: (row["verb"], row["noun"]) for row in csv.DictReader(table)}
    top_classes = zip(*(scores.argmax(axis=1) for scores in logits.values()), strict=True)
    assert actual == {
        f"val{index}": (f"v{verb}", f"n{noun}") for index, (verb, noun) in enumerate(top_classes)
    }


def test_evaluate_rejects_invalid_score_arrays(data):
    scores = data.generate_logits(1)["verb_output"]
    ids = data.ids.tolist()
    nan_scores = scores.copy()
    nan_scores[17, 2] = np.nan
    cases = {
        "no scores for val199": (ids[:-1], scores[:-1]),
        "not in the annotations: unknown": ([*ids, "unknown"], scores[[*range(200), 0]]),
        "val3 more than once": ([*ids, "val3"], scores[[*range(200), 0]]),
        "NaN or infinite verb scores for val17": (ids, nan_scores),
        "has 6 verbs, but the annotations .* have 7": (ids, scores[:, :6]),
        "expected a 2D numeric array": (ids, scores[:5]),
        "Python objects": (np.array([{}] * 200), scores),
    }
    for message, (case_ids, case_scores) in cases.items():
        with pytest.raises(EpicError, match=message):
            evaluate(
                data.config(),
                scores=data.save_scores(narration_id=case_ids, verb_output=case_scores),
            )


def test_evaluate_reads_ids_stored_as_object_array(data):
    logits = data.generate_logits(1)
    expected = evaluate(data.config(), scores=data.save_scores(**logits)).metrics
    paths = data.save_scores(narration_id=data.ids.astype(object), **logits)
    assert evaluate(data.config(), scores=paths).metrics == approximate_metrics(expected)


def test_cli_requires_run_option_when_several_runs_match(data):
    data.add_run("first", "verb", 1)
    assert "no finished noun run" in data.invoke("epic-ensemble").stderr
    data.add_run("second", "verb", 2)
    data.add_run("nouns", "noun", 3)
    assert "several verb runs: first, second" in data.invoke("epic-ensemble").stderr
    result = data.invoke("epic-ensemble", "--run", "second=2", "--run", "nouns", "--json")
    assert json.loads(result.stdout)["members"] == {"verb": {"second": 2}, "noun": {"nouns": 1}}


def test_evaluate_rejects_run_trained_on_evaluated_split(data):
    data.add_run("all", "verb", 1, splits=("train", "val"))
    with pytest.raises(EpicError, match="trained on 'val'"):
        evaluate(data.config(), runs={"all": 1})
    with pytest.raises(EpicError, match="training segments overlap most of val0"):
        evaluate(data.config(), scores=[data.work / "runs/all/scores/val.npz"])


def test_evaluate_rejects_stale_scores_after_annotation_change(data):
    data.add_run("verbs", "verb", 1)
    data.edit("val.csv", "val5,val-0,5,6", "val5,val-0,5,9")
    with pytest.raises(EpicError, match="times of val5 have changed"):
        evaluate(data.config(), runs={"verbs": 1})
    data.edit("train.csv", ",v6,", ",zap,")
    with pytest.raises(EpicError, match="differ from index 6: stored v6; current zap"):
        evaluate(data.config(), runs={"verbs": 1})


def test_unknown_class_counts_as_error_and_formula_label_is_escaped(data):
    data.edit("val.csv", "val0,val-0,0,1,v0", "val0,val-0,0,1,=1+1")
    perfect_logits = 9 * np.eye(VERB_COUNT)[data.pairs["val"][:, 0]] - 1
    result = evaluate(data.config(), scores=data.save_scores(verb_output=perfect_logits))
    assert list(result.metrics) == ["verb"]
    assert (result.metrics["verb"]["top1"], result.metrics["verb"]["top5"]) == (99.5, 99.5)
    assert result.predictions.read_text().splitlines()[1].endswith(",'=1+1")


def create_official_project(shared, tmp_path, dataset_name, splits):
    """Write a config for `dataset_name`, and scores.npz with seeded scores for `splits`."""
    (tmp_path / "epic.toml").write_text(
        f'[data]\ndataset = "{dataset_name}"\nannotations = "{shared}/epic/{dataset_name}"'
    )
    config = load_config(tmp_path / "epic.toml")
    dataset = load_dataset(config.data)
    rng = np.random.default_rng(0)
    segments = dataset.get_segments(splits)
    scores = {}
    for task, classes in dataset.classes.items():
        scores[task] = rng.normal(size=(len(segments), len(classes))).astype(np.float32)
        if dataset.is_labelled(splits[0], task):
            scores[task][
                np.arange(len(segments)), [segment.get_label(task) for segment in segments]
            ] += 2.5
    ids = (
        {"uid": [int(segment.id) for segment in segments]}
        if dataset_name == "ek55"
        else {"narration_id": [segment.id for segment in segments]}
    )
    np.savez(tmp_path / "scores.npz", **ids, verb_output=scores["verb"], noun_output=scores["noun"])
    return config, dataset, scores


# The official evaluators' results for these seeded scores: the epic-kitchens package 1.7.1,
# and evaluate.py of epic-kitchens/C1-Action-Recognition.
OFFICIAL_METRICS = {
    "ek55": {
        "verb": {"top1": 47.60462, "top5": 75.7811, "precision": 55.80086, "recall": 47.93008},
        "noun": {"top1": 35.40996, "top5": 61.27627, "precision": 60.32511, "recall": 34.92568},
        "action": {"top1": 16.53096, "top5": 35.84548, "precision": 42.77639, "recall": 13.50297},
    },
    "ek100": {
        "verb": {
            "top1": 49.28631,
            "top5": 77.82375,
            "unseen_top1": 49.01408,
            "tail_top1": 50.39773,
        },
        "noun": {
            "top1": 36.30534,
            "top5": 62.44311,
            "unseen_top1": 36.15023,
            "tail_top1": 36.05263,
        },
        "action": {
            "top1": 17.69756,
            "top5": 37.16384,
            "unseen_top1": 18.12207,
            "tail_top1": 18.84058,
        },
    },
}


@pytest.mark.parametrize("dataset_name", ["ek55", "ek100"])
def test_recognition_metrics_match_official_evaluators(shared, tmp_path, dataset_name):
    config, _, _ = create_official_project(shared, tmp_path, dataset_name, ["val"])
    metrics = evaluate(config, scores=[tmp_path / "scores.npz"]).metrics
    for target, expected in OFFICIAL_METRICS[dataset_name].items():
        assert {key: metrics[target][key] for key in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_anticipation_metrics_match_official_evaluator(shared, tmp_path):
    # From evaluate_anticipation_json_ek100.py of epic-kitchens/C3-Action-Anticipation.
    expected = {
        "verb": [77.45036, 72.39415, 77.37139],
        "noun": [60.41912, 60.80776, 59.31124],
        "action": [37.24883, 35.04819, 38.07805],
    }
    create_official_project(shared, tmp_path, "ek100", ["val"])
    config = load_config(tmp_path / "epic.toml", {"train.anticipation": 1})
    metrics = evaluate(config, scores=[tmp_path / "scores.npz"]).metrics
    for target, values in expected.items():
        actual = [
            metrics[target][f"{prefix}mean_top5_recall"] for prefix in ("", "unseen_", "tail_")
        ]
        assert actual == pytest.approx(values, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset_name", "file_names", "header"),
    [
        ("ek55", {"test_s1": "seen.json", "test_s2": "unseen.json"}, {"version": "0.1"}),
        ("ek100", {"test": "test.json"}, {"version": "0.2", "sls_pt": 2, "sls_tl": 4, "sls_td": 3}),
    ],
)
def test_submission_covers_official_test_splits(shared, tmp_path, dataset_name, file_names, header):
    config, dataset, scores = create_official_project(
        shared, tmp_path, dataset_name, list(file_names)
    )
    submit(config, tmp_path / "entry.zip", "frequency", [tmp_path / "scores.npz"])
    verb_count, noun_count = (len(classes) for classes in dataset.classes.values())
    prior_weights = create_dense_prior(
        [(segment.verb, segment.noun) for segment in dataset.get_split("train")],
        verb_count,
        noun_count,
    )
    results = {}
    with zipfile.ZipFile(tmp_path / "entry.zip") as archive:
        assert archive.namelist() == list(file_names.values())
        for split, file_name in file_names.items():
            entry = json.loads(archive.read(file_name), parse_constant=pytest.fail)
            results |= (split_results := entry.pop("results"))
            assert entry == {"challenge": "action_recognition", **header}
            assert list(split_results) == [segment.id for segment in dataset.get_split(split)]
    assert {tuple(map(len, result.values())) for result in results.values()} == {
        (verb_count, noun_count, 100)
    }
    for row, result in list(enumerate(results.values()))[::997]:
        verb_scores, noun_scores = (
            compute_softmax(scores[task][row, None].astype(float))[0] for task in ("verb", "noun")
        )
        np.testing.assert_allclose(
            [result["noun"][str(label)] for label in range(noun_count)],
            np.log(noun_scores),
            atol=1e-5,
        )
        top_pairs = np.argsort(-(prior_weights * np.outer(verb_scores, noun_scores)).ravel())[:100]
        ranked_actions = sorted(result["action"], key=result["action"].get, reverse=True)
        assert ranked_actions == [f"{pair // noun_count},{pair % noun_count}" for pair in top_pairs]


@pytest.mark.slow
def test_evaluate_rejects_scores_with_other_dataset_class_count(shared, tmp_path):
    create_official_project(shared, tmp_path, "ek100", ["val"])
    (tmp_path / "epic.toml").write_text(
        f'[data]\ndataset = "ek55"\nannotations = "{shared}/epic/ek55"'
    )
    with pytest.raises(EpicError, match=r"has 97 verbs, but the annotations \(ek55\) have 125"):
        evaluate(load_config(tmp_path / "epic.toml"), scores=[tmp_path / "scores.npz"])
