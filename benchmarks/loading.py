"""Benchmark of the single-threaded CPU time from a stored video to a normalised clip tensor."""

import functools

import av
import numpy as np
from av.video.reformatter import Interpolation

from benchmarks.harness import Job
from benchmarks.videos import encode_video, load_project_config, write_project
from epic_common.stores.h264 import create_jpeg_codec
from epic_common.video.pixels import ACCURATE_SCALING

CLIP_COUNT = 12
_JPEG_COLOUR_OPTIONS = {"dst_colorspace": "ITU601", "dst_color_range": "JPEG"}


def write_frame_stores(directory, video_path, segment_count=1):
    """Write a project with a clip store, and the same frames as JPEGs and MP4 for the peers.

    Returns:
        The number of frames.
    """
    from epic_common.stores.clips import count_frames
    from epic_common.video.reader import VideoReader
    from epic_extract.job import extract_clips

    frame_count = count_frames(write_project(directory, video_path, 10, segment_count))
    extract_clips(load_project_config(directory)).raise_if_failed()
    with VideoReader(directory / "work/clips/v.mp4") as store:
        frame_size = store.first_frame.width, store.first_frame.height
    with VideoReader(directory / "videos/v.mp4") as reader:
        (directory / "jpegs").mkdir()
        images = []
        scaling = {"interpolation": Interpolation.AREA | ACCURATE_SCALING}
        for index, frame in enumerate(reader.read_frames_at(np.arange(frame_count) / 30)):
            images.append(frame.reformat(*frame_size, "rgb24", **scaling).to_ndarray())
            resized_frame = frame.reformat(
                *frame_size, "yuvj420p", **_JPEG_COLOUR_OPTIONS, **scaling
            )
            (packet,) = create_jpeg_codec(*frame_size).encode(resized_frame)
            (directory / f"jpegs/{index}.jpg").write_bytes(bytes(packet))
    np.save(directory / "exact.npy", images)
    frames = (av.VideoFrame.from_ndarray(image, "rgb24") for image in images)
    encode_video(directory / "copy.mp4", frames, 30, frame_size, {})
    return frame_count


def create_job(directory, inputs):
    """Write the frame stores in `directory`, and return the job that loads clips from them."""
    frame_count = write_frame_stores(directory, inputs.video)
    variants = {
        "ours": functools.partial(_set_up_product, directory),
        **{
            f"{mode} {backend}": functools.partial(
                _set_up_peer, directory, frame_count, backend, mode == "tuned"
            )
            for mode in ("shipped", "tuned")
            for backend in ("JPEG", "decord", "torchcodec")
        },
    }
    compare_outputs = functools.partial(_compare_clips, _measure_fidelity(directory))
    return Job("loading 64-frame clips", "clip, CPU", variants, compare_outputs, uses_cpu_time=True)


def _compare_clips(fidelity, output, reference):
    """Compare the tensor descriptions in two outputs, and return (description, is_equal).

    The crops are random, so pixels cannot be compared. The clip store's `fidelity` is used instead.
    """
    description, is_product = output
    if description != reference[0]:
        return f"{description}, expected {reference[0]}", False
    return fidelity if is_product else ("the same shape and type", True)


def _describe_tensor(clips):
    return f"{clips.dtype} {tuple(clips.shape)} on {clips.device.type}"


def _set_up_product(directory):
    import torch

    from epic_common.models.clip_transform import ClipTransform
    from epic_common.runtime.hardware import select_device
    from epic_common.video.sources import VideoSources
    from epic_manifests.dataset import load_dataset
    from epic_train.data.samples import SampleReader
    from epic_train.data.schedule import Schedule
    from epic_train.plan import TrainingPlan

    torch.set_num_threads(1)
    config = load_project_config(directory, train__fusion="none", train__epochs=CLIP_COUNT)
    run = config.get_default_run("verb")
    reader = TrainingPlan.from_config(
        config, load_dataset(config.data), VideoSources(directory / "videos"), run
    ).training
    transform = ClipTransform(run.crop, (0.45,), (0.225,), device := select_device("auto"))

    def run_workload():
        for samples in Schedule(run, 1, 1).iter_samples(0):
            batch = SampleReader(reader)[samples]  # Every variant reopens its file for each clip.
            clips = transform(batch.clips.to(device))
        return CLIP_COUNT, (_describe_tensor(clips), True)

    return run_workload


def _set_up_peer(directory, frame_count, backend, is_tuned):
    import torch

    from benchmarks.scripts.clips import read_random_clip, to_network_input
    from epic_common.runtime.hardware import select_device

    torch.set_num_threads(1)
    device = select_device("auto")

    def run_workload():
        rng = np.random.default_rng(0)
        for _ in range(CLIP_COUNT):
            clips = to_network_input(
                read_random_clip(directory, frame_count, backend, is_tuned, rng)[None], device
            )
        return CLIP_COUNT, (_describe_tensor(clips), False)

    return run_workload


def _measure_fidelity(directory):
    """Compare the clip store with the JPEGs, and return (description, is_equal).

    `is_equal` is true if the store has at least the JPEGs' PSNR and at most a fifth of their size.
    """
    reference_images = np.load(directory / "exact.npy")
    jpeg_paths = [directory / f"jpegs/{index}.jpg" for index in range(len(reference_images))]
    store_path = directory / "work/clips/v.mp4"

    def decode_images(path):
        # Use ACCURATE_SCALING: FFmpeg's default conversion blurs chroma, unlike Pillow's.
        interpolation = Interpolation.BILINEAR | ACCURATE_SCALING
        with av.open(str(path)) as container:
            return [
                frame.to_ndarray(format="rgb24", interpolation=interpolation)
                for frame in container.decode()
            ]

    def compute_psnr(images):
        mean_squared_errors = [
            np.mean((reference.astype(float) - image) ** 2)
            for reference, image in zip(reference_images, images, strict=True)
        ]
        return 10 * np.log10(255**2 / np.mean(mean_squared_errors))

    store_psnr = compute_psnr(decode_images(store_path))
    jpeg_psnr = compute_psnr(decode_images(path)[0] for path in jpeg_paths)
    # EPIC-KITCHENS has 60 JPEGs a second, but only the store's 30 were written here.
    size_ratio = store_path.stat().st_size / (2 * sum(path.stat().st_size for path in jpeg_paths))
    description = (
        f"{store_psnr:.1f} dB against JPEG's {jpeg_psnr:.1f}, in {size_ratio:.0%} of the space"
    )
    return description, bool(store_psnr >= jpeg_psnr and size_ratio <= 0.2)
