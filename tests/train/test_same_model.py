"""Tests that trained weights depend on the config, and not on memory or rank count."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_extract.job import extract_flow
from epic_train.data.schedule import Schedule
from epic_train.engine.device_context import DeviceContext
from epic_train.job import train
from epic_train.models.backbones import BACKBONES, resnet
from helpers.training import read_weights

pytestmark = pytest.mark.usefixtures("narrow_resnet18")


def assert_weights_close(project, first_run, second_run):
    for name, expected in read_weights(project, first_run).items():
        actual = read_weights(project, second_run)[name]
        np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=1e-3, err_msg=name)


@pytest.fixture
def fp32_project(extracted):
    """An extracted project that trains for one fp32 step, on a batch of six clips."""
    settings = 'epochs = 1\nprecision = "fp32"\nlearning_rate = 0.0001'
    extracted.edit("epic.toml", "epochs = 2", settings)
    extracted.edit("epic.toml", "batch_size = 4", "batch_size = 6")
    extracted.edit("epic.toml", "crop = 32", "crop = 64")
    return extracted


@pytest.mark.slow
@pytest.mark.parametrize("freeze_batch_norm", [False, True])
def test_memory_limit_does_not_change_weights(fp32_project, monkeypatch, freeze_batch_norm):
    config = fp32_project.config(train={"freeze_batch_norm": freeze_batch_norm})
    train(config, "verb", "large")
    fit_micro_batch = DeviceContext.fit_micro_batch
    monkeypatch.setattr(
        DeviceContext,
        "fit_micro_batch",
        lambda context, run, _: fit_micro_batch(context, run, 2**40),
    )
    train(config, "verb", "small")
    assert_weights_close(fp32_project, "large", "small")


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [6, 2])
def test_two_ranks_match_one_rank_with_batch_norm(fp32_project, micro_batch):
    train(fp32_project.config(train={"micro_batch": micro_batch}), "verb", "one")
    fp32_project.run_torchrun(
        "epic-train", "--task=verb", "--name=two", f"--micro-batch={micro_batch}"
    )
    assert read_weights(fp32_project, "two")["backbone.bn1.num_batches_tracked"] == 6 // micro_batch
    assert_weights_close(fp32_project, "one", "two")


def test_micro_batch_that_changes_batch_norm_size_makes_run_stale(fp32_project):
    train(fp32_project.config(), "verb")
    assert not train(fp32_project.config(train={"micro_batch": 6}), "verb").trained
    with pytest.raises(EpicError, match="batch_norm_batch was 6, is 3"):
        train(fp32_project.config(train={"micro_batch": 3}), "verb")


@given(st.integers(1, 64), st.integers(1, 64), st.integers(1, 16))
def test_batch_norm_groups_are_independent_of_rank_count(
    batch_size, batch_norm_size, max_rank_count
):
    def list_batch_norm_groups(rank_count):
        schedules = [
            Schedule(
                NetworkConfig(task="verb", batch_size=batch_size),
                batch_size,
                1,
                rank,
                rank_count,
                batch_norm_size,
            )
            for rank in range(rank_count)
        ]
        groups = []
        for micro_batches in zip(
            *(schedule.get_micro_batches(0) for schedule in schedules), strict=True
        ):
            assert all(
                0 < len(micro_batch.indexes) <= 2 * batch_norm_size for micro_batch in micro_batches
            )
            clips = [
                pair
                for micro_batch in micro_batches
                for pair in zip(micro_batch.indexes, micro_batch.groups, strict=True)
            ]
            groups += [
                {index for index, clip_group in clips if clip_group == group}
                for group in range(micro_batches[0].group_count)
            ]
        return groups

    assert list_batch_norm_groups(min(max_rank_count, batch_size)) == list_batch_norm_groups(1)
    assert sorted(index for group in list_batch_norm_groups(1) for index in group) == list(
        range(batch_size)
    )


@pytest.mark.parametrize(
    ("stem_frames", "settings", "expect_frozen_statistics"),
    [
        (7, {}, True),
        (7, {"freeze_batch_norm": False}, False),
        (7, {"micro_batch": 6}, False),
        (7, {"modality": "flow"}, False),
        (None, {}, False),
    ],
)
def test_default_freezes_only_video_statistics_of_same_modality(
    fp32_project, monkeypatch, stem_frames, settings, expect_frozen_statistics
):
    """A seven-frame stem identifies Hara's Kinetics weights, and a 2D stem an image model's."""
    layout = dataclasses.replace(resnet.LAYOUTS["resnet18"], base_width=8, stem_frames=7)
    monkeypatch.setitem(BACKBONES, "resnet50-hara", functools.partial(resnet.ResNet3d, layout))
    state = resnet.ResNet3d(layout).state_dict()
    if stem_frames is None:
        state = {
            name: tensor[:, :, 0].clone() if tensor.ndim == 5 else tensor
            for name, tensor in state.items()
        }
    torch.save(state, fp32_project.folder / "w.pth")
    config = fp32_project.config(
        train={"backbone": "resnet50-hara", "weights": "w.pth", **settings}
    )
    if "modality" in settings:
        extract_flow(config).raise_if_failed()
    train(config, "verb")
    assert (
        read_weights(fp32_project)["backbone.bn1.running_mean"] == 0
    ).all() == expect_frozen_statistics
    assert not train(config, "verb").trained
