"""Tests of the timeline model's components against brute-force reference implementations."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epic_common.config import StackConfig
from epic_common.models.encoders.vjepa2 import Vjepa2, compute_motion
from epic_common.sampling import ChunkSampler
from epic_common.segments import Segment
from epic_common.video.reader import VideoReader
from epic_common.video.static_frames import ThumbnailReader, find_static_spans, measure_span
from epic_train.timeline import examples
from epic_train.timeline.decoding import decode_viterbi
from epic_train.timeline.novelty import (
    compute_class_similarity,
    compute_reconstruction_error,
    fit_centroids,
    fit_novelty,
)
from helpers.encoders import save_encoder
from helpers.videos import steady, texture, write_video


def score_sequence(labels, scores, transitions, switch_cost):
    """Return the Viterbi objective of `labels`. An initial pause may follow any action."""
    pause_label = len(transitions)
    total_score = scores[np.arange(len(labels)), labels].sum()
    run_labels = [label for label, _ in itertools.groupby(labels)]
    actions = [label for label in run_labels if label != pause_label]
    total_score -= (
        switch_cost / 2 * sum(label != pause_label for label in run_labels[:-1] + run_labels[1:])
    )
    total_score += sum(transitions[pair] for pair in itertools.pairwise(actions))
    return total_score + (
        transitions[:, actions[0]].max() if actions and run_labels[0] == pause_label else 0
    )


@given(st.integers(0, 9999), st.integers(1, 6))
def test_viterbi_decoding_matches_exhaustive_search(seed, step_count):
    rng = np.random.default_rng(seed)
    scores = 2 * rng.normal(size=(step_count, 3))
    transitions = rng.uniform(-1, 1, (2, 2))
    max_score = max(
        score_sequence(list(labels), scores, transitions, 1.5)
        for labels in itertools.product(range(3), repeat=step_count)
    )
    assert score_sequence(
        decode_viterbi(scores, transitions, 1.5).tolist(), scores, transitions, 1.5
    ) == pytest.approx(max_score)


@given(st.floats(0, 9), st.floats(0.01, 7))
def test_pooled_feature_is_mean_and_difference_of_halves(start, duration):
    sampler = ChunkSampler(2)
    segment = Segment("", "", "", start, start + duration, None, None)
    steps = np.random.default_rng(0).normal(size=(8, 4, 3)).astype(np.float32)
    rows = steps[[round(chunk_start / 2) for chunk_start, _ in sampler.sample_spans(segment, 16)]]
    times = start + duration * (np.arange(20_000) + 0.5) / 20_000
    first_half, second_half = (
        steps.reshape(-1, 3)[(times * 2).astype(int)].reshape(2, -1, 3).mean(axis=1)
    )
    expected = [*(first_half + second_half) / 2, *(second_half - first_half)]
    np.testing.assert_allclose(
        sampler.pool_rows(lambda _: rows, (), segment, 16), expected, atol=5e-3
    )


def test_single_step_chunk_equals_classifier_pooler_output(tmp_path):
    model = save_encoder(tmp_path, auto_class="AutoModelForVideoClassification", crop_size=32)
    clips = torch.randn(3, 3, 2, 32, 32)
    branches = {"b": {"backbone": str(tmp_path), "chunk": 1, "frames": 2}}
    spec = StackConfig(task="verb", fusion="stack", branches=branches).features["b"]
    with torch.no_grad():
        tokens = model.vjepa2(clips.transpose(1, 2), skip_predictor=True).last_hidden_state
        torch.testing.assert_close(Vjepa2(model, spec)(clips)[:, 0, :48], model.pooler(tokens))


def test_motion_feature_is_nonzero_only_in_changed_cell_and_step():
    clips = torch.zeros(1, 3, 8, 32, 32)
    clips[:, :, 5:, 8:16, 24:] = 1
    assert compute_motion(clips)[0].nonzero().tolist() == [[2, 7]]


def test_reconstruction_error_exceeds_limit_only_out_of_distribution():
    torch.manual_seed(0)
    rows = torch.randn(600, 6) @ torch.randn(6, 200) + 0.3 * torch.randn(600, 200)
    novelty_state = fit_novelty(rows[:500], torch.arange(500) // 100)
    assert compute_reconstruction_error(rows[500:], novelty_state).max() < novelty_state["limit"]
    assert (
        compute_reconstruction_error(rows[500:, torch.randperm(200)], novelty_state).min()
        > novelty_state["limit"]
    )
    assert fit_novelty(rows, torch.zeros(600, dtype=int))["limit"] == torch.inf


def test_static_spans_include_black_frozen_and_noise_but_not_slight_motion(tmp_path):
    scene = texture(192, 256, grain=32)
    rng = np.random.default_rng(0)

    def draw_slight_motion(time):
        image = scene.copy()
        image[90:100, round(8 * time) :][:, :10] = 255
        return image

    renderers = [
        draw_slight_motion,
        lambda _: scene * 0,
        lambda time: np.roll(scene // 4, round(30 * time), axis=1),  # Low brightness.
        lambda _: (scene + rng.integers(-4, 5, scene.shape)).clip(0, 255).astype(np.uint8),
        draw_slight_motion,
        lambda _: rng.integers(96, 160, scene.shape, np.uint8),
    ]
    path = write_video(
        tmp_path / "v.mp4", steady(20, 12), lambda time: renderers[int(time / 2)](time)
    )
    with VideoReader(path) as video_reader:
        reader = ThumbnailReader.from_video(video_reader)
        assert find_static_spans(reader, 40) == ([(2, 4), (10, 12)], [(2, 4), (6, 8)])
        assert find_static_spans(reader, 0).blank == []
        assert [measure_span(reader, (start, start + 2))[1] for start in (8, 6, 0)] == [
            False,
            True,
            False,
        ]
        assert measure_span(reader, (2, 4))[0] == 0


def test_only_features_far_from_all_centroids_fall_below_min_similarity():
    torch.manual_seed(0)
    labels = torch.arange(600) % 3
    directions = torch.randn(3, 200)
    rows = directions[labels] + torch.randn(600, 200)
    centroids, threshold = fit_centroids(rows, labels, torch.arange(600) // 100).values()
    shifted_rows = directions[labels] + torch.randn(600, 200) + 0.7 * torch.randn(200)
    assert compute_class_similarity(shifted_rows, centroids).min() > threshold
    assert compute_class_similarity(torch.randn(600, 200), centroids).max() < threshold
    assert fit_centroids(rows, labels, torch.zeros(600, dtype=int))["min_similarity"] == 0


def test_step_sample_of_long_recording_contains_every_class(monkeypatch):
    monkeypatch.setattr(examples, "_MAX_STEPS", 128)
    labels = np.random.default_rng(0).integers(-2, 300, 2000).repeat(4)
    is_sampled = examples._sample(labels, 0)
    assert set(labels[is_sampled]) - {examples.GAP} == set(labels[labels >= 0])
    assert is_sampled.sum() <= 128 + 8 * 300
