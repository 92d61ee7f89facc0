"""End-to-end tests of the `own-data` preset."""

import json
import shutil

import numpy as np
import pytest

from epic_common.config_file import load_config
from epic_common.errors import EpicError
from epic_train.job import train
from epic_workflow.predict import Predictor
from helpers.encoders import save_encoder
from helpers.projects import invoke
from helpers.training import read_weights

pytestmark = pytest.mark.usefixtures("brief_timeline_training")


def read_segment_scores(project, segment_id):
    """Return the action and noun probabilities that the run stored for `segment_id`."""
    with np.load(project.work / "runs/action/scores/val.npz") as file:
        row = file["narration_id"].tolist().index(segment_id)
        actions = np.exp(file["action_output"][row])
        return {"action": actions, "noun": np.bincount(file["action_classes"][:, 1], actions)}


@pytest.mark.parametrize("preset", ["own-data", "fast"])
def test_init_writes_one_stack_for_both_tasks(stacked, preset):
    config = stacked.folder / "new.toml"
    arguments = "--preset", preset, "--config", config, "--data", stacked.folder
    assert invoke("epic", "init", *arguments).exit_code == 0
    (run,) = load_config(config).get_runs().values()
    assert (run.fusion, run.tasks, run.requires_clip_store) == ("stack", ("verb", "noun"), False)


def test_preset_trains_and_bundle_reproduces_run_scores(stacked, tmp_path):
    assert "Time: roughly 1 min" in stacked.invoke("epic", "check").stdout
    assert stacked.invoke("epic", "run").exit_code == 0
    metrics = json.loads(stacked.invoke("epic-ensemble", "--reweight", "--json").stdout)
    assert [metrics[target]["top1"] for target in ("verb", "noun", "action")] == [100] * 3
    assert stacked.invoke("epic", "export", tmp_path / "bundle").exit_code == 0
    video = stacked.folder / "videos/P2_1.mp4"
    expected = read_segment_scores(stacked, "P2_1a")
    timeline = json.loads(stacked.invoke("epic", "predict", video, "--json").stdout)
    assert {segment["actions"][0]["noun"] for segment in timeline["segments"]} == {"leek"}
    predictions = [Predictor(stacked.config(), cache=False).predict(video, [(0.2, 1.2)])]
    for encoder in ("video", "images"):
        shutil.rmtree(stacked.folder / encoder)
    predictions.append(Predictor(tmp_path / "bundle").predict(video, [(0.2, 1.2)]))
    for (segment,) in (prediction.segments for prediction in predictions):
        nouns = dict(zip(["leek", "plum", "tomato"], expected["noun"], strict=True))
        assert segment.nouns == pytest.approx(nouns, abs=2e-3)
        assert segment.actions[0].score == pytest.approx(expected["action"].max(), abs=2e-3)


@pytest.mark.parametrize("from_video", ["true", "false"])
def test_predicted_segment_of_long_video_matches_run_scores(stacked, from_video):
    """Test a segment whose `chunk` and `context` span several blocks of the clip store."""
    stacked.edit("epic.toml", "from_video = true", f"from_video = {from_video}")
    stacked.edit("epic.toml", "chunk = 2.0", "chunk = 3.0")
    stacked.write_scene("long", 1, seconds=21)
    stacked.append("val.csv", "late,long,16.2,17,wash,leek,P2\n")
    assert stacked.invoke("epic", "run").exit_code == 0
    prediction = Predictor(stacked.config(), cache=False).predict(
        stacked.folder / "videos/long.mp4", [(16.2, 17)]
    )
    expected = np.sort(read_segment_scores(stacked, "late")["action"])[::-1][:5]
    scores = [action.score for action in prediction.segments[0].actions]
    np.testing.assert_allclose(np.log(scores), np.log(expected), atol=1e-3)


def test_validation_labels_do_not_affect_weights(stacked):
    train(stacked.config(), "action")
    original_weights = read_weights(stacked, "action")
    stacked.edit("val.csv", "leek", "plum")
    shutil.rmtree(stacked.work / "runs")
    train(stacked.config(), "action")
    retrained_weights = read_weights(stacked, "action")
    assert original_weights.keys() == retrained_weights.keys()
    assert all(
        (original_weights[name] == retrained_weights[name]).all() for name in original_weights
    )


def test_changed_branch_or_encoder_makes_run_stale(stacked):
    train(stacked.config(), "action")
    stacked.edit("epic.toml", "context = 3.0", "context = 1.0")
    with pytest.raises(EpicError, match=r"branches\.context\.context"):
        train(stacked.config(), "action")
    stacked.edit("epic.toml", "context = 1.0", "context = 3.0")
    assert not train(stacked.config(), "action").trained
    save_encoder(stacked.folder / "video", auto_class="AutoModelForVideoClassification")
    assert "branches.motion.backbone" in stacked.invoke("epic", "run").stderr
    assert stacked.invoke("epic", "run", "--overwrite").exit_code == 0


def test_preset_trains_with_labels_of_one_task(stacked):
    for split in ("train.csv", "val.csv"):
        stacked.edit(split, ",verb,", ",remark,")
    result = stacked.invoke("epic", "run")
    assert result.exit_code == 0, result.stderr
    metrics = json.loads(stacked.invoke("epic", "crossval", "--json").stdout)
    assert metrics["noun"]["top1"] == 100
    assert "verb" not in metrics


def test_class_with_no_example_is_scored_only_by_name_classifier(stacked):
    (stacked.folder / "nouns.csv").write_text("id,key\n0,leek\n1,plum\n2,tomato\n3,rice\n")
    stacked.edit("epic.toml", "[data]", '[data]\nnoun_classes = "nouns.csv"')
    train(stacked.config(), "action")
    assert read_segment_scores(stacked, "P2_1a")["noun"][3] > 1e-6
    stacked.edit("epic.toml", "class_names = true", "")
    train(stacked.config(), "action", overwrite=True)
    assert read_segment_scores(stacked, "P2_1a")["noun"][3] == 0
