import pytest

from epic_common.config_file import load_config
from epic_common.errors import EpicError
from helpers.projects import invoke

DATA_SECTION = '[data]\nsplits = { train = "labels/train.csv" }\n'


def load_config_text(directory, text, overrides=None, encoding="utf-8"):
    """Write `text` to `epic.toml` in `directory`, and load it with `overrides`."""
    (directory / "epic.toml").write_text(text, encoding=encoding)
    return load_config(directory / "epic.toml", overrides or {})


def test_load_config_resolves_relative_paths_and_preserves_hub_ids(tmp_path):
    config = load_config_text(
        tmp_path, DATA_SECTION + '[detections]\ndetector = "a/b"\nweights = "w.pth"'
    )
    assert config.data.splits == {"train": tmp_path / "labels/train.csv"}
    assert config.data.work == tmp_path / "work"
    assert (config.detections.detector, config.detections.weights) == (
        "a/b",
        str(tmp_path / "w.pth"),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_load_config_reads_crlf_and_windows_encodings(tmp_path, encoding):
    text = (DATA_SECTION + 'videos = "vidéos"\n').replace("\n", "\r\n")
    assert load_config_text(tmp_path, text, encoding=encoding).data.videos == tmp_path / "vidéos"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            DATA_SECTION + "[train]\nepoch = 3",
            "train.epoch is not a setting. Did you mean 'epochs'",
        ),
        (DATA_SECTION + "[train]\ntop_k = 3", r"belongs under \[detections\]"),
        (DATA_SECTION + "[train]\nepochs = 0", "train.epochs = 0: .*greater than 0"),
        (DATA_SECTION + "[train]\nepochs = true", "train.epochs = True"),
        (DATA_SECTION + "[train]\nlearning_rate = nan", "train.learning_rate = nan"),
        (DATA_SECTION + '[train]\nfusion = "gfa"', "'gfa-a', 'gfa-b'"),
        (DATA_SECTION + 'dataset = "ek55"', "either `dataset` and `annotations`, or `splits`"),
        (DATA_SECTION + "[runs.a]\nepochs = 1", "runs.a.task is missing"),
        (DATA_SECTION + '[runs."../a"]\ntask = "verb"', "is not a valid file name"),
        (DATA_SECTION + 'videos = "C:\\Users"', "line 3.*'single'"),
        ("", "data is missing"),
    ],
)
def test_load_config_reports_invalid_setting(tmp_path, text, message):
    with pytest.raises(EpicError, match=message):
        load_config_text(tmp_path, text)


def test_runs_inherit_settings_and_overrides_take_precedence(tmp_path):
    text = (
        DATA_SECTION + "[detections]\nsize = 99\n[train]\nepochs = 7\ncrop = 64\n"
        '[runs.a]\ntask = "noun"\nepochs = 3\nframes = 8\ndetections = { features = "head" }'
    )
    run = load_config_text(tmp_path, text, {"train.frames": 4}).runs["a"]
    assert (run.epochs, run.crop, run.frames) == (3, 64, 4)
    assert (run.detections.features, run.detections.size) == ("head", 99)


def test_init_writes_defaults_and_does_not_overwrite(tmp_path):
    path = tmp_path / "epic.toml"
    assert invoke("epic", "init", "--config", path).exit_code == 0
    config = load_config(path)
    (tmp_path / "bare").mkdir()
    defaults = load_config_text(tmp_path / "bare", DATA_SECTION)
    assert (config.detections, config.train) == (defaults.detections, defaults.train)
    assert (config.data.dataset, config.data.videos.name) == ("ek55", "EPIC-KITCHENS")
    result = invoke("epic", "init", "--config", path, "--preset", "laptop")
    assert result.exit_code == 1
    assert load_config(path) == config


def test_init_discovers_videos_and_labels_in_data_directory(project, tmp_path):
    path = tmp_path / "elsewhere" / "epic.toml"
    invoke("epic", "init", "--config", path, "--preset", "laptop", "--data", project.folder)
    config = load_config(path)
    assert config.data.videos == project.folder / "videos"
    assert config.data.splits == project.config().data.splits
    assert config.detections.detector == "facebook/detr-resnet-50"
