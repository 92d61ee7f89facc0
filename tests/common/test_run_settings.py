"""Tests that each key of `[train]` either changes a run's fingerprint or is rejected."""

import pytest

from epic_common.config import NetworkConfig, StackConfig
from epic_common.config.root import INHERITED_SECTIONS, RUN_KEYS
from epic_common.config.stack import BranchConfig
from epic_common.config_file import load_config
from epic_common.errors import EpicError

DATA_SECTION = '[data]\nsplits = { train = "train.csv" }\n'
BRANCHES = {"a": {"backbone": "org/video", "chunk": 2}, "b": {"backbone": "org/images", "fps": 1}}
BASE_SETTINGS = {
    "cnn": {},
    "user's classes": {"backbone": "net:Net", "fusion": "net:Fusion"},
    "frozen encoder": {"backbone": "org/video"},
    "fine-tuned encoder": {"backbone": "org/video", "finetune_encoder": True},
    "clip_features": {"clip_features": {"folder": "features", "rate": 2, "seconds": 1}},
    "stack": {"fusion": "stack", "branches": BRANCHES},
    "stack with timeline": {"fusion": "stack", "branches": BRANCHES, "timeline": True},
}
NEW_VALUES = {
    **dict.fromkeys(("finetune_encoder", "whole_frame", "flip", "freeze_batch_norm"), True),
    **dict.fromkeys(("timeline", "quantize"), True),
    "backbone_options": {"width": 3},
    "fusion_options": {"width": 3},
    **dict.fromkeys(("gfa_divisor", "clip_seconds", "anticipation", "frames", "epochs"), 6),
    **dict.fromkeys(("batch_size", "micro_batch", "views", "seed"), 6),
    **dict.fromkeys(("learning_rate", "momentum", "weight_decay", "warmup", "dropout"), 0.25),
    "backbone": "i3d",
    "modality": "flow",
    "weights": "random",
    "clip_features": {"folder": "features", "rate": 5, "seconds": 1},
    "token_grid": [2, 1, 1],
    "pooling": "trained",
    "fusion": "concat",
    "objects": False,
    "gfa_scale": "constant",
    "crop": 64,
    "crop_scale": [0.5, 0.6],
    "splits": ["train", "val"],
    "precision": "fp32",
    "branches": {"c": {"backbone": "org/video", "chunk": 1}},
    "gaps": "background",
}
NEW_BRANCH_VALUES = {
    **dict.fromkeys(("whole_frame", "from_video", "fixed_grid", "class_names"), True),
    **dict.fromkeys(("frames", "fps", "chunk", "context", "position_scale"), 4),
    "backbone": "org/other",
    "pooling": "mean",
    "crop": 64,
    "crop_scale": 0.5,
}


@pytest.fixture
def config_path(tmp_path):
    path = tmp_path / "epic.toml"
    path.write_text(DATA_SECTION)
    return path


def load_run(path, settings):
    return load_config(path, {f"train.{key}": value for key, value in settings.items()}).train


def get_recorded_inputs(run):
    """Return the inputs that a model or its scores record. Only the scores record `views`."""
    return run.get_fingerprint() | run.model_locations | {"views": run.views}


def test_every_key_has_a_test_value():
    assert NEW_VALUES.keys() == RUN_KEYS.keys() - {"task", *INHERITED_SECTIONS}
    assert NEW_BRANCH_VALUES.keys() == BranchConfig.model_fields.keys()


@pytest.mark.parametrize("base", BASE_SETTINGS)
def test_each_setting_changes_the_fingerprint_or_is_rejected(config_path, base):
    settings = BASE_SETTINGS[base]
    identity = get_recorded_inputs(load_run(config_path, settings))
    ignored_keys = set()
    for key, value in NEW_VALUES.items():
        try:
            run = load_run(config_path, settings | {key: value})
        except EpicError:
            continue
        if get_recorded_inputs(run) == identity and settings.get(key) != value:
            ignored_keys.add(key)
    # `micro_batch` only limits memory, except with batch norm, which test_same_model.py tests.
    replaced_keys = {"backbone", "weights"} if base == "clip_features" else set()
    assert ignored_keys == {"micro_batch", *replaced_keys}


@pytest.mark.parametrize("branch", BRANCHES)
def test_each_branch_setting_changes_the_fingerprint_or_is_rejected(config_path, branch):
    identity = get_recorded_inputs(load_run(config_path, BASE_SETTINGS["stack"]))
    changed_count = 0
    for key, value in NEW_BRANCH_VALUES.items():
        branches = BRANCHES | {branch: BRANCHES[branch] | {key: value}}
        try:
            run = load_run(config_path, {"fusion": "stack", "branches": branches})
        except EpicError:
            continue
        assert get_recorded_inputs(run) != identity, key
        changed_count += 1
    assert changed_count > len(NEW_BRANCH_VALUES) / 2


@pytest.mark.parametrize(
    ("base", "run_type", "other_type"),
    [("stack", StackConfig, NetworkConfig), ("cnn", NetworkConfig, StackConfig)],
)
def test_other_estimators_keys_are_rejected(config_path, base, run_type, other_type):
    for key in other_type.model_fields.keys() - {*run_type.model_fields, *INHERITED_SECTIONS}:
        with pytest.raises(EpicError, match=rf"train\.{key} has no effect"):
            load_run(config_path, BASE_SETTINGS[base] | {key: NEW_VALUES[key]})


@pytest.mark.parametrize(
    ("base", "key", "value"),
    [
        ("cnn", "quantize", True),
        ("cnn", "finetune_encoder", True),
        ("cnn", "gfa_divisor", 3),
        ("frozen encoder", "flip", True),
        ("stack", "gaps", "background"),
        ("stack", "weights", "model.pth"),
    ],
)
def test_inactive_setting_is_rejected(config_path, base, key, value):
    with pytest.raises(EpicError, match=rf"train\.{key} has no effect"):
        load_run(config_path, BASE_SETTINGS[base] | {key: value})


@pytest.mark.parametrize(
    ("base", "key"), [("frozen encoder", "flip"), ("cnn", "gfa_divisor"), ("stack", "gaps")]
)
def test_inactive_setting_does_not_change_the_fingerprint(config_path, base, key):
    run = load_run(config_path, BASE_SETTINGS[base])
    assert run.override({key: NEW_VALUES[key]}).get_fingerprint() == run.get_fingerprint()


def test_train_key_is_accepted_if_one_run_inherits_and_uses_it(config_path):
    config_path.write_text(
        DATA_SECTION + '[train]\nepochs = 3\ntimeline = true\nweights = "timm/resnet50.a1_in1k"\n'
        '[train.branches.a]\nbackbone = "org/video"\nchunk = 2\n'
        '[runs.network]\ntask = "verb"\n[runs.stack]\ntask = "noun"\nfusion = "stack"\n'
    )
    runs = load_config(config_path).runs
    assert (runs["network"].epochs, runs["stack"].timeline_branch) == (3, "a")
    with pytest.raises(EpicError, match=r"runs\.stack\.epochs has no effect"):
        load_config(config_path, {"runs.stack.epochs": 3})
    with pytest.raises(EpicError, match=r"train\.timeline has no effect"):
        load_config(config_path, {"runs.stack.timeline": False})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[train]\ntask = "verb"', r"train\.task is not a setting"),
        (
            '[detections]\nsize = 1\n[runs.a]\ntask = "verb"',
            r"settings:\n  detections\.size = 1: .*$",
        ),
        ('[train]\nepochs = 0\n[runs.a]\ntask = "verb"', r"settings:\n  train\.epochs = 0: .*$"),
        ("[train]\ndetections = { size = 1 }", r"train\.detections"),
    ],
)
def test_inherited_error_is_reported_once(config_path, text, message):
    config_path.write_text(DATA_SECTION + text)
    with pytest.raises(EpicError, match=message):
        load_config(config_path)
