"""Every registered estimator, encoder family and segmenter must pass these tests."""

import itertools
import shutil

import numpy as np
import pytest
from torch.utils.data import DataLoader

from epic_common.config import NetworkConfig, StackConfig
from epic_common.models.encoders import FAMILIES, get_family
from epic_train import job
from epic_train.data.dataset import SegmentFeatures
from epic_train.engine import checkpoints
from epic_train.estimator import ESTIMATORS
from epic_workflow.crossval import cross_validate
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor, segmenters
from helpers.encoders import save_family
from helpers.projects import read_run_scores

pytestmark = pytest.mark.usefixtures("brief_timeline_training")

BASE_CONFIG = (
    '[data]\nsplits = { train = "train.csv", val = "val.csv" }\n[runs.noun]\ntask = "noun"\n'
)
FAST_CASES = [(NetworkConfig, "videomae"), (StackConfig, "dinov2")]
VIDEO = "videos/P2_1.mp4"


def format_run_table(run_type, family):
    """Return the body of `[runs.noun]` for an estimator on a frozen encoder of `family`."""
    encoder = 'backbone = "encoder", frames = 2, crop = 32, pooling = "mean"'
    if run_type is NetworkConfig:
        return encoder.replace(", ", "\n") + '\nfusion = "none"\nepochs = 2\nviews = 1'
    sampling = ", fps = 1" if get_family(family).IS_IMAGE_ENCODER else ""
    return f'fusion = "stack"\nviews = 1\nbranches = {{ only = {{ {encoder}{sampling} }} }}'


def iter_cases():
    """Yield each pair of estimator and encoder family, marked slow unless in `FAST_CASES`."""
    for case in itertools.product(ESTIMATORS, FAMILIES):
        marks = () if case in FAST_CASES else pytest.mark.slow
        yield pytest.param(case, marks=marks, id=f"{case[0].__name__}-{case[1]}")


@pytest.fixture(scope="module", params=list(iter_cases()))
def trained_master(request, stacked_master, tmp_path_factory):
    run_type, family = request.param
    project = stacked_master.copy(tmp_path_factory.mktemp("conformance") / "project")
    save_family(project.folder / "encoder", family)
    (project.folder / "epic.toml").write_text(BASE_CONFIG + format_run_table(run_type, family))
    assert type(project.config().runs["noun"]) is run_type
    assert run_stages(project.config()).runs["noun"].trained
    return project


@pytest.fixture
def trained(trained_master, tmp_path):
    return trained_master.copy(tmp_path / "project")


def assert_same_scores(project, expected):
    """Assert that the run "noun" has the `expected` scores, and that they vary by segment."""
    actual = read_run_scores(project, "noun")
    assert np.std(list(expected.values()), axis=0).max() > 1e-4
    np.testing.assert_array_equal(list(actual.values()), list(expected.values()))


def test_saved_model_reproduces_its_scores(trained):
    expected = read_run_scores(trained, "noun")
    (trained.work / "runs/noun/scores/val.npz").unlink()
    assert not job.train(trained.config(), name="noun").trained
    assert_same_scores(trained, expected)


def test_interrupted_training_resumes_to_the_same_scores(trained, monkeypatch):
    expected = read_run_scores(trained, "noun")
    shutil.rmtree(trained.work / "runs")
    stage_file = checkpoints.stage_file

    def interrupt_before_final_model(path):
        if path.name == "model.safetensors":
            raise KeyboardInterrupt
        return stage_file(path)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "stage_file", interrupt_before_final_model)
        with pytest.raises(KeyboardInterrupt):
            job.train(trained.config(), name="noun")
    assert job.train(trained.config(), name="noun").trained
    assert_same_scores(trained, expected)


def test_project_and_bundle_predict_the_stored_scores(trained, tmp_path):
    predictor = Predictor(trained.config(), cache=False)
    predictor.export(tmp_path / "bundle")
    (segment,) = predictor.predict(trained.folder / VIDEO, [(1.5, 2.8)]).segments
    expected = dict(
        zip(["leek", "plum", "tomato"], read_run_scores(trained, "noun")["P2_1b"], strict=True)
    )
    assert segment.nouns == pytest.approx(expected, abs=1e-3)
    shutil.rmtree(trained.folder / "encoder")
    shutil.rmtree(trained.work)
    prediction = Predictor(tmp_path / "bundle").predict(trained.folder / VIDEO, [(1.5, 2.8)])
    assert prediction.segments[0].nouns == pytest.approx(segment.nouns, abs=1e-6)


def test_fold_of_validation_participant_matches_run_scores(trained):
    result = cross_validate(trained.config())
    assert [fold.held_out for fold in result.folds] == [["P0"], ["P1"], ["P2"]]
    scores = np.exp(result.pooled.final.fused["noun"][result.rows[2]])
    np.testing.assert_allclose(scores, list(read_run_scores(trained, "noun").values()), atol=1e-5)


def test_segment_features_batch_with_the_default_collate(trained):
    features = SegmentFeatures(trained.config(), "val", run="noun")
    (batch,) = DataLoader(features, batch_size=6)
    assert batch["clip"].shape == (6, 1, 48)
    assert len(batch["clip"][::2].unique(dim=0)) == 3
    assert [features.classes["noun"][index] for index in batch["noun"][::2]] == [
        *("tomato", "leek", "plum")
    ]


def test_segment_features_equal_stack_branch_features(stacked):
    config = stacked.config()
    features = SegmentFeatures(config)
    expected = features._reader.branch_features
    sample = features["P1_0a"]
    row = [segment.id for segment in features._reader.segments].index("P1_0a")
    for name in ("context", "motion", "scene"):
        np.testing.assert_array_equal(sample["branches"][name], expected[name][row])
    assert sample["clip"].shape == (1, 48 + 2 * 112 + 48)


@pytest.mark.parametrize(
    ("options", "segmenter_type"),
    [({}, segmenters.LearnedSegmenter), ({"window": 1}, segmenters.SlidingWindowSegmenter)],
)
def test_segments_and_gaps_partition_the_video(stacked, caplog, options, segmenter_type):
    job.train(stacked.config(), name="action")
    predictor = Predictor(stacked.config())
    assert type(predictor._select_segmenter(options.get("window"), None)) is segmenter_type
    assert ("timeline model of 'action' is not used" in caplog.text) == bool(options)
    predictor.export(stacked.folder / "bundle")
    for everywhere in (False, True):
        prediction = predictor.predict(stacked.folder / VIDEO, everywhere=everywhere, **options)
        spans = sorted((span.start, span.stop) for span in (*prediction.segments, *prediction.gaps))
        assert [start for start, _ in spans] == [0, *(stop for _, stop in spans[:-1])]
        assert spans[-1][1] == pytest.approx(prediction.duration)
    assert not prediction.gaps
    bundle = Predictor(stacked.folder / "bundle")
    assert bundle.predict(stacked.folder / VIDEO, everywhere=True, **options) == prediction
