import csv
import json
from collections import Counter

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from epic_common.errors import EpicError
from epic_common.segments import Segment
from epic_ensemble import fitted
from epic_ensemble.fusion import apply_temperature
from epic_ensemble.intervals import bootstrap_intervals
from epic_ensemble.job import evaluate
from epic_manifests.dataset import count_pairs
from helpers.projects import HEADER
from helpers.scores import NOUN_COUNT, VERB_COUNT, compute_softmax


def create_segments(pairs, video_count=10):
    return [
        Segment(str(index), f"v{index % video_count}", "", 0, 1, *pair)
        for index, pair in enumerate(pairs.tolist())
    ]


def compute_dense_probabilities(parameters, pair_counts, scores):
    """Evaluate the documented formula for all pairs: (segments, verbs, nouns)."""
    verb_scores, noun_scores = (
        sum(
            weight * compute_softmax(logits / temperature)
            for logits, weight, temperature in zip(
                scores[task], parameters.weights[task], parameters.temperatures[task], strict=True
            )
        )
        for task in ("verb", "noun")
    )
    verb_marginal, noun_marginal = (
        pair_counts.sum(axis, keepdims=True).clip(0.5) / pair_counts.sum() for axis in (1, 0)
    )
    ratio = (
        parameters.smoothing
        + (1 - parameters.smoothing)
        * pair_counts
        / pair_counts.sum()
        / verb_marginal
        / noun_marginal
    )
    prior_weights = (
        ratio**parameters.strength
        * verb_marginal ** parameters.class_powers["verb"]
        * noun_marginal ** parameters.class_powers["noun"]
    )
    joint_scores = prior_weights * verb_scores[:, :, None] * noun_scores[:, None]
    return joint_scores / joint_scores.sum(axis=(1, 2), keepdims=True)


def generate_counts_and_scores(rng, verb_count, noun_count, row_count):
    """Return random pair counts, and the scores of two verb members and one noun member."""
    counts = rng.poisson(0.6, (verb_count, noun_count)) + np.eye(verb_count, noun_count)
    shapes = {"verb": (2, row_count, verb_count), "noun": (1, row_count, noun_count)}
    return counts, {
        task: [apply_temperature(logits, 1) for logits in rng.normal(0, 2, shape)]
        for task, shape in shapes.items()
    }


@given(
    st.integers(0, 999), st.integers(1, 9), st.integers(1, 9), st.integers(1, 100), st.floats(0, 3)
)
def test_fitted_ranking_matches_dense_formula(seed, verb_count, noun_count, rank_count, strength):
    rng = np.random.default_rng(seed)
    counts, scores = generate_counts_and_scores(rng, verb_count, noun_count, 3)
    fit = fitted.FittedParameters(
        {"verb": [0.3, 0.7], "noun": [1]}, {"verb": [0.5, 2], "noun": [1.3]},
        strength, rng.uniform(0.01, 0.9), {"verb": 0.4, "noun": -0.2},
    )  # fmt: skip
    ranking = fit.create_combiner(counts).combine_scores(scores, rank_count).actions
    joint_scores = compute_dense_probabilities(fit, counts, scores).reshape(3, -1)
    order = np.argsort(-joint_scores)[:, :rank_count]
    assert (ranking.verbs * noun_count + ranking.nouns).tolist() == order.tolist()
    np.testing.assert_allclose(
        np.exp(ranking.scores), np.take_along_axis(joint_scores, order, 1), rtol=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_brier_loss_and_gradient_match_dense_reference(seed):
    rng = np.random.default_rng(seed)
    counts, scores = generate_counts_and_scores(rng, 4, 5, 30)
    targets = rng.integers([4, 5], size=(30, 2))

    def compute_brier_score(values):
        weights = np.exp(values[4:6])
        temperatures = np.exp(-values)
        fit = fitted.FittedParameters(
            {"verb": weights / weights.sum(), "noun": [1]},
            {"verb": temperatures[6:8], "noun": temperatures[9:]},
            values[0], 1 / (1 + np.exp(values[1])), {"verb": values[2], "noun": values[3]},
        )  # fmt: skip
        return (
            (
                compute_dense_probabilities(fit, counts, scores).reshape(30, -1)
                - np.eye(20)[targets @ [5, 1]]
            )
            ** 2
        ).sum()

    values = rng.uniform(0.1, 0.9, 10)
    loss, gradient = fitted._BrierScore(scores, create_segments(targets), counts)(values)
    assert loss + 30 == pytest.approx(compute_brier_score(values), rel=1e-5)
    finite_differences = [
        (compute_brier_score(values + step) - compute_brier_score(values - step)) / 2e-5
        for step in 1e-5 * np.eye(10)
    ]
    np.testing.assert_allclose(gradient, finite_differences, atol=1e-4)


def compute_count_matrix(segments):
    return fitted.to_count_matrix(
        Counter((segment.verb, segment.noun) for segment in segments),
        {"verb": range(15), "noun": range(25)},
    )


def simulate_segments_and_scores(error_kind, row_count=4000, verb_count=15, noun_count=25):
    """Return long-tailed training and validation segments, and scores with `error_kind` errors."""
    rng = np.random.default_rng(0)
    frequencies = rng.gamma(0.15, size=(verb_count, noun_count)) / np.outer(
        np.arange(1, verb_count + 1), np.arange(2, noun_count + 2)
    )
    sampled_pairs = rng.choice(
        frequencies.size, (3, row_count), p=(frequencies / frequencies.sum()).ravel()
    )
    training_pairs, targets, distractors = np.stack(np.divmod(sampled_pairs, noun_count), axis=2)
    # For correlated errors, both classifiers are biased towards the same probable wrong action.
    distractor_weight = rng.uniform(0, 0.9, (row_count, 1)) * (error_kind == "correlated")
    scores = {}
    for column, (task, class_count) in enumerate({"verb": verb_count, "noun": noun_count}.items()):
        signal = (1 - distractor_weight) * np.eye(class_count)[
            targets[:, column]
        ] + distractor_weight * np.eye(class_count)[distractors[:, column]]
        logits = 1.5 * (
            rng.normal(size=signal.shape) + (3 if distractor_weight.any() else 1.5) * signal
        )
        log_counts = np.log(np.bincount(training_pairs[:, column], minlength=class_count) + 0.5)
        scores[task] = [apply_temperature(logits + log_counts * (error_kind != "balanced"), 1)]
    return create_segments(training_pairs), create_segments(targets, 20), scores


@pytest.mark.parametrize("error_kind", ["independent", "correlated", "balanced"])
def test_cross_validated_fit_is_no_worse_than_best_count_prior(error_kind):
    from epic_ensemble.actions import create_count_prior
    from epic_ensemble.combiner import Combiner
    from epic_ensemble.metrics import compute_hits, get_ranked_classes

    training_segments, segments, scores = simulate_segments_and_scores(error_kind)
    weights = {"verb": [1], "noun": [1]}

    def compute_top1_hits(predictions):
        return compute_hits(
            "action", get_ranked_classes(predictions, segments)["action"], segments
        )[:, 0].astype(int)

    priors = [
        None,
        create_count_prior(count_pairs(training_segments), "frequency"),
        create_count_prior(count_pairs(training_segments), "conditional"),
    ]
    baseline_hits = max(
        (
            compute_top1_hits(Combiner(weights, prior=prior).combine_scores(scores, 1))
            for prior in priors
        ),
        key=sum,
    )
    fitted_hits = compute_top1_hits(
        fitted.predict_cross_validated(
            fitted.ValidationData(scores, segments, compute_count_matrix(training_segments)),
            weights,
            1,
        )
    )
    low, high = bootstrap_intervals({"gain": fitted_hits - baseline_hits}, segments).bounds["gain"]
    assert (low if error_kind == "independent" else high) > 0


def test_fit_recovers_temperature_and_downweights_noise_member():
    training_segments, segments, scores = simulate_segments_and_scores("independent")
    (calibrated_scores,) = scores["verb"]
    noise = np.random.default_rng(1).permutation(scores["verb"][0])
    scores["verb"] = [apply_temperature(calibrated_scores, 1 / 3), noise]
    fit = fitted.fit_parameters(
        [fitted.ValidationData(scores, segments, compute_count_matrix(training_segments))],
        {"verb": [1, 1], "noun": [1]},
    )
    assert fit.weights["verb"][0] > 0.9
    assert fit.temperatures["verb"][0] == pytest.approx(3, rel=0.15)
    assert fit.temperatures["noun"][0] == pytest.approx(1, rel=0.15)


def read_action_scores(result):
    return {
        row["narration_id"]: row["action_score"]
        for row in csv.DictReader(result.predictions.read_text().splitlines())
    }


def test_cross_validated_scores_are_independent_of_same_video_labels(data):
    paths = data.save_scores(**data.generate_logits(1))
    original_scores = read_action_scores(evaluate(data.config(), prior="fitted", scores=paths))
    rows = (data.folder / "val.csv").read_text().splitlines()
    rows[1:21] = [row.rsplit(",", 2)[0] + ",v0,n5" for row in rows[1:21]]
    (data.folder / "val.csv").write_text("\n".join(rows))
    result = evaluate(data.config(), prior="fitted", scores=paths)
    relabelled_scores = read_action_scores(result)
    assert [relabelled_scores[f"val{index}"] for index in range(20)] == [
        original_scores[f"val{index}"] for index in range(20)
    ]
    assert [relabelled_scores[f"val{index}"] for index in range(20, 40)] != [
        original_scores[f"val{index}"] for index in range(20, 40)
    ]
    assert "fitted, cross-validated" in str(result)


def test_run_trained_on_val_uses_parameters_fitted_for_counterpart(data):
    rows = [f"test{index},test,{index},{index + 1}" for index in range(200)]
    (data.folder / "test.csv").write_text("\n".join([HEADER, *rows]))
    data.edit("epic.toml", " }", ', test = "test.csv" }')
    final_runs = {"all-verb": 1, "all-noun": 1}
    for task in ("verb", "noun"):
        data.add_run(f"all-{task}", task, 2, ("train", "val"), "test")
    with pytest.raises(EpicError, match=r"'all-verb' trains on `val`.*excludes `val`"):
        evaluate(data.config(), "test", "fitted", runs=final_runs)
    for task in ("verb", "noun"):
        data.add_run(task, task, 1)
    fit = evaluate(data.config(), "val", "fitted", runs={"verb": 1, "noun": 1}).fit
    result = evaluate(data.config(), "test", "fitted", runs=final_runs)
    assert result.fit == fit
    counts = np.zeros((VERB_COUNT, NOUN_COUNT))
    np.add.at(counts, tuple(np.concatenate(list(data.pairs.values())).T), 1)
    scores = {task: [data.generate_logits(2)[f"{task}_output"]] for task in ("verb", "noun")}
    actual = np.array(list(read_action_scores(result).values()), float)
    np.testing.assert_allclose(
        actual, compute_dense_probabilities(fit, counts, scores).max(axis=(1, 2)), atol=1e-5
    )


def test_fitted_prior_pairs_score_files_across_splits_by_model(data):
    rows = [f"test{index},test,{index},{index + 1}" for index in range(200)]
    (data.folder / "test.csv").write_text("\n".join([HEADER, *rows]))
    data.edit("epic.toml", " }", ', test = "test.csv" }')
    files = {}
    for split in ("val", "test"):
        for seed, name in enumerate(["a", "b", "n"]):
            data.append("epic.toml", f"\n[train]\nseed = {seed}")
            data.add_run(name, "noun" if name == "n" else "verb", seed, scored_split=split)
            data.edit("epic.toml", f"\n[train]\nseed = {seed}", "")
            files[name, split] = data.work / f"runs/{name}/scores/{split}.npz"
    paths = list(files.values())
    assert len(evaluate(data.config(), "test", "fitted", paths).fit.weights["verb"]) == 2
    with pytest.raises(EpicError, match="fitted parameters of another model"):
        evaluate(data.config(), "test", "fitted", paths[:3] + paths[:2:-1])
    with pytest.raises(EpicError, match="has a duplicate file"):
        evaluate(data.config(), "val", "fitted", paths[:3] * 2)


def test_fitted_prior_rejects_single_validation_video(data):
    for video_index in range(1, 10):
        data.edit("val.csv", f",val-{video_index},", ",val-0,")
    (path,) = data.save_scores(**data.generate_logits(1))
    assert (
        "has only one" in data.invoke("epic-ensemble", "--scores", path, "--prior", "fitted").stderr
    )


def test_intervals_are_binomial_if_independent_and_wider_if_correlated():
    hits = np.random.default_rng(0).random(3000) < 0.3
    pairs = np.zeros((3000, 2), int)
    expected = 100 * (hits.mean() + np.array([-1.96, 1.96]) * np.sqrt(hits.var() / 3000))
    for video_count, unit in [(3, "segments"), (300, "videos")]:
        intervals = bootstrap_intervals(
            {"top1": hits.astype(int)}, create_segments(pairs, video_count)
        )
        assert intervals.resampling_unit == unit
        np.testing.assert_allclose(intervals.bounds["top1"], expected, atol=0.3)
    low, high = bootstrap_intervals(
        {"top1": np.tile(hits[:30], 100).astype(int)}, create_segments(pairs, 30)
    ).bounds["top1"]
    assert high - low > 7 * np.ptp(expected)


def test_interval_of_small_all_correct_sample_matches_wilson():
    actual = bootstrap_intervals(
        {"top1": np.ones(18, bool)}, create_segments(np.zeros((18, 2), int))
    ).bounds["top1"]
    expected = scipy.stats.binomtest(18, 18).proportion_ci(method="wilson")
    assert actual == pytest.approx((100 * expected.low, 100), abs=0.01)


def test_cli_prints_interval_of_reweighting_gain(data):
    (path,) = data.save_scores(**data.generate_logits(1))
    result = json.loads(
        data.invoke("epic-ensemble", "--scores", path, "--reweight", "--json").stdout
    )
    low, high = result["intervals"]["action_top1_gain"]
    assert (
        0 < low < result["action"]["top1"] - result["without_reweighting"]["action"]["top1"] < high
    )
    assert (
        f"({low:+.1f} to {high:+.1f})."
        in data.invoke("epic-ensemble", "--scores", path, "--reweight").stdout
    )
