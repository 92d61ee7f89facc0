"""Inference optimisations of frozen encoders, compared with transformers' reference layers."""

import copy
import shutil
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epic_common.stores.embeddings import EmbeddingRecord
from epic_common.stores.span_files import read_span_index
from epic_extract.encoders.int8 import Int8Linear, has_int8
from epic_extract.encoders.rotary import tabulate_rotations
from epic_extract.encoders.worker_pool import EncoderWorkerPool
from epic_extract.job import extract_embeddings
from helpers.encoders import SIZES, read_embedding_rows, save_encoder

requires_int8 = pytest.mark.skipif(not has_int8(), reason="requires AVX2")


@pytest.fixture
def four_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(previous_count)


@requires_int8
@given(st.integers(0, 999), st.sampled_from([1e-6, 1, 1e4]), st.booleans())
def test_int8_approximates_fp32_with_outlier_channel_and_token(seed, scale, has_bias):
    torch.manual_seed(seed)
    layer = torch.nn.Linear(128, 40, has_bias).requires_grad_(False)
    tokens = scale * torch.randn(2, 5, 128)
    tokens[..., 3] *= 20
    tokens[0, 0] *= 1000
    tokens[1, 1] = 0
    actual = Int8Linear(layer)(tokens)
    expected = layer(tokens)
    signal_norms = (tokens @ layer.weight.T).norm(dim=2)
    assert ((actual - expected).norm(dim=2) <= 0.04 * signal_norms).all()


def test_tabulated_rotations_match_transformers(tmp_path):
    model = save_encoder(tmp_path, crop_size=48).encoder
    tabulate_rotations(optimized_model := copy.deepcopy(model))
    for frame_count in (6, 2, 6):
        clips = torch.randn(2, frame_count, 3, 48, 48)
        torch.testing.assert_close(
            optimized_model(clips).last_hidden_state, model(clips).last_hidden_state
        )


def test_rotation_tables_do_not_retain_weights(tmp_path):
    tabulate_rotations(model := save_encoder(tmp_path).encoder)
    weight = weakref.ref(model.layer[0].attention.query.weight)
    model = None
    assert weight() is None


@requires_int8
@pytest.mark.usefixtures("four_threads")
def test_quantized_cache_approximates_fp32_for_any_worker_count(project, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx2": True})
    monkeypatch.setitem(SIZES, "hidden_size", 64)
    monkeypatch.setitem(SIZES, "num_hidden_layers", 3)
    save_encoder(project.folder / "encoder")
    project.edit("epic.toml", '"resnet18"\nweights = "random"', '"encoder"\nfusion = "none"')

    def extract_rows(workers=None, **settings):
        shutil.rmtree(project.work / "embeddings", ignore_errors=True)
        config = project.config(train=settings, hardware={"device": "cpu", "workers": workers})
        extract_embeddings(config).raise_if_failed()
        (path,) = project.work.glob("embeddings/*/A.h5")
        rows = np.stack(list(read_embedding_rows(project, "A").values())).astype(float)
        return rows, read_span_index(path, EmbeddingRecord)[0].precision, path

    fp32_rows, _, fp32_path = extract_rows()
    int8_rows, precision, path = extract_rows(quantize=True)
    assert precision == "int8"
    assert path != fp32_path
    assert 1e-3 < np.linalg.norm(int8_rows - fp32_rows) / np.linalg.norm(fp32_rows) < 0.1
    np.testing.assert_array_equal(extract_rows(workers=1, quantize=True)[0], int8_rows)
    np.testing.assert_array_equal(extract_rows(quantize=True, precision="fp32")[0], fp32_rows)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize(
    ("clip_count", "worker_count"), [(1, 1), (2, 2), (3, 1), (4, 4), (6, 2), (101, 4)]
)
def test_worker_pool_uses_all_cores_and_restores_thread_count(clip_count, worker_count):
    pool = EncoderWorkerPool(torch.device("cpu"), clip_count, None)
    thread_counts = []

    def record_worker_thread_count():
        with pool.acquire_reader_slot():
            thread_counts.append(torch.get_num_threads())

    for target in (
        record_worker_thread_count,
        lambda: thread_counts.append(torch.get_num_threads()),
    ):
        (thread := threading.Thread(target=target)).start()
        thread.join()
    assert (pool.worker_count, thread_counts) == (worker_count, [4 // worker_count, 4])


@given(st.integers(0, 200), st.integers(1, 40), st.integers(1, 8), st.sampled_from(["cpu", "cuda"]))
def test_shards_contain_each_clip_once_in_order(clip_count, max_batch_size, workers, device):
    shards = EncoderWorkerPool(torch.device(device), clip_count, workers).shard_clips(
        range(clip_count), max_batch_size
    )
    batches = [batch for shard in shards for batch in shard]
    assert [clip for batch in batches for clip in batch] == list(range(clip_count))
    assert len(shards) <= workers
    assert all(shards)
    assert all(len(batch) <= max_batch_size for batch in batches)
