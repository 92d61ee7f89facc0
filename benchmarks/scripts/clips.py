"""Loading of training clips from JPEG frames, or with decord or torchcodec."""

import cv2
import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.harness import has_gpu
from epic_common.runtime.cluster import get_cpu_count

CLIP_FRAME_COUNT = 64
CROP_SIZE = 224


def read_clip(directory, backend, frame_indices):
    """Return the frames at `frame_indices` as uint8 (T, 3, H, W).

    `backend` is "decord", "torchcodec" or "JPEG".
    """
    if backend == "decord":
        import decord

        reader = decord.VideoReader(str(directory / "copy.mp4"), num_threads=1)
        frames = reader.get_batch(frame_indices).asnumpy()
    elif backend == "torchcodec":
        from torchcodec.decoders import VideoDecoder

        decoder = VideoDecoder(
            directory / "copy.mp4", num_ffmpeg_threads=1, seek_mode="approximate"
        )
        return decoder.get_frames_at(frame_indices).data
    else:
        cv2.setNumThreads(1)
        paths = (f"{directory}/jpegs/{index}.jpg" for index in frame_indices)
        frames = np.stack([cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths])
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def read_random_clip(directory, frame_count, backend, is_tuned, rng):
    """Return a random clip of a video of `frame_count` frames, cropped at SlowFast's scales."""
    start = int(rng.integers(frame_count - CLIP_FRAME_COUNT + 1))
    scale = rng.uniform(0.7, 0.875)
    return crop_clip(
        read_clip(directory, backend, [*range(start, start + CLIP_FRAME_COUNT)]), scale, is_tuned
    )


def crop_clip(clip, scale, is_tuned=True, crop_class=v2.RandomCrop):
    """Return a square of `scale` times the short side of `clip`, as (T, 3, CROP_SIZE, CROP_SIZE).

    With `is_tuned` the result is uint8. Otherwise SlowFast's float transforms also normalise it.
    """
    crop_side_length = round(min(clip.shape[2:]) * scale)
    if is_tuned:
        return v2.functional.resize(crop_class(crop_side_length)(clip), [CROP_SIZE, CROP_SIZE])
    resized_clip = torch.nn.functional.interpolate(
        (clip.float() / 255 - 0.45) / 0.225,
        scale_factor=CROP_SIZE / crop_side_length,
        mode="bilinear",
    )
    return crop_class(CROP_SIZE, pad_if_needed=True)(resized_clip)


def to_network_input(clips, device):
    """Convert `clips` (B, T, 3, H, W) to normalised float (B, 3, T, H, W) on `device`."""
    clips = clips.to(device, non_blocking=True).transpose(1, 2)
    if clips.dtype != torch.uint8:
        return clips.contiguous()
    pixels = clips.to(torch.float32, memory_format=torch.channels_last_3d)
    return pixels.sub_(0.45 * 255).div_(0.225 * 255)


class MappedDataset(torch.utils.data.Dataset):
    """Dataset whose elements are `read_sample` applied to each of `sample_keys`."""

    def __init__(self, read_sample, sample_keys):
        self._read_sample = read_sample
        self._sample_keys = sample_keys

    def __len__(self):
        return len(self._sample_keys)

    def __getitem__(self, index):
        return self._read_sample(self._sample_keys[index])

    def create_loader(self, batch_size):
        """Return a `DataLoader`. On a CPU, `num_workers` is 0, as the network uses every core."""
        worker_options = {
            "num_workers": min(get_cpu_count() - 1, 12),
            "multiprocessing_context": "fork",
        }
        options = worker_options | {"pin_memory": True} if has_gpu() else {}
        return torch.utils.data.DataLoader(self, batch_size, **options)
