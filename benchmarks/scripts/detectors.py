"""Detection of boxes and their RoI features, with mmdetection and with transformers."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import roi_align

from benchmarks.harness import configure_peer_device, has_gpu
from epic_common.runtime.cluster import get_cpu_count
from epic_common.runtime.threads import iterate_in_threads
from epic_extract.detectors.base import select_detector_dtype

TOP_K = 10


class Detector(NamedTuple):
    """Common interface to the detectors of both libraries."""

    preprocess_frame: Callable
    """Function from an RGB frame to the library's input."""
    detect_batch: Callable
    """Function from preprocessed frames to boxes in 0-1, last feature maps and (height, width)."""
    is_tuned: bool


@torch.inference_mode()
def detect_videos(detector, videos):
    """Return the boxes (K, 4) and features (K, D) of each frame of each of `videos`.

    Each video is an iterable of PyAV frames.
    """

    def iter_inputs(video_index):
        for frame in videos[video_index]:
            yield video_index, detector.preprocess_frame(frame.to_ndarray(format="rgb24"))

    indices = range(len(videos))
    detections_by_video = [[] for _ in videos]
    inputs = itertools.chain.from_iterable(map(iter_inputs, indices))
    if detector.is_tuned:
        inputs = iterate_in_threads(iter_inputs, indices, get_cpu_count(), 32)
    for batch in itertools.batched(inputs, 16 if detector.is_tuned and has_gpu() else 1):
        boxes, feature_maps, (height, width) = detector.detect_batch([image for _, image in batch])
        rois = [corners * corners.new_tensor([width, height] * 2) for corners in boxes]
        pooled_features = roi_align(feature_maps.float(), rois, 7, 1 / 32, aligned=True).mean(
            dim=(2, 3)
        )
        features = pooled_features.half().cpu().split(list(map(len, boxes)))
        for (video_index, _), corners, frame_features in zip(batch, boxes, features, strict=True):
            detections_by_video[video_index].append((corners.cpu().numpy(), frame_features.numpy()))
    return detections_by_video


def load_mmdet_detector(detector_name, weights_path, is_tuned):
    """Return a `Detector` for `detector_name` in mmdetection's zoo, with `weights_path` loaded."""
    from epic_extract.detectors.mmdet_setup import import_mmdet, route_roi_align
    from epic_extract.zoo import get_zoo_entry

    import_mmdet()
    from mmcv.cnn import fuse_conv_bn
    from mmcv.transforms import Compose
    from mmdet.apis import init_detector
    from mmengine.dataset import pseudo_collate

    device, autocast = configure_peer_device(is_tuned, select_detector_dtype)
    model = init_detector(
        str(get_zoo_entry(detector_name)[0]), weights_path, palette="coco", device=str(device)
    )
    route_roi_align(model)
    if is_tuned:
        model = fuse_conv_bn(model).to(memory_format=torch.channels_last)
    feature_maps = []
    model.backbone.register_forward_hook(lambda _, __, output: feature_maps.append(output[-1]))
    transforms = model.cfg.test_dataloader.dataset.pipeline
    pipeline = Compose([{"type": "mmdet.LoadImageFromNDArray"}, *transforms[1:]])

    def preprocess_frame(frame):
        return pipeline({"img": np.ascontiguousarray(frame[..., ::-1]), "img_id": 0})

    def detect_batch(samples):
        with autocast():
            results = model.test_step(pseudo_collate(samples))
        height, width = results[0].ori_shape
        boxes = [result.pred_instances.bboxes[:TOP_K].float() for result in results]
        boxes = [corners / corners.new_tensor([width, height] * 2) for corners in boxes]
        return boxes, feature_maps.pop(), results[0].img_shape

    return Detector(preprocess_frame, detect_batch, is_tuned)


def load_hub_detector(detector_name, _weights_path, is_tuned):
    """Return a `Detector` for the Hugging Face model `detector_name`, loaded with transformers."""
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    device, autocast = configure_peer_device(is_tuned, select_detector_dtype)
    processor = AutoImageProcessor.from_pretrained(detector_name)
    model = AutoModelForObjectDetection.from_pretrained(detector_name).eval().to(device)
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    model = model.to(memory_format=memory_format)
    feature_maps = []
    model.model.backbone.register_forward_hook(
        lambda _, __, output: feature_maps.append(output[-1][0])
    )

    def preprocess_frame(frame):
        return processor(images=frame, return_tensors="pt")["pixel_values"]

    def detect_batch(images):
        images = torch.cat(images).to(device, memory_format=memory_format)
        with autocast():
            output = model(images)
        results = processor.post_process_object_detection(output, threshold=0.05)
        top_boxes = [
            result["boxes"][result["scores"].argsort(descending=True)[:TOP_K]] for result in results
        ]
        return (
            [boxes.float().clamp(0, 1) for boxes in top_boxes],
            feature_maps.pop(),
            images.shape[2:],
        )

    return Detector(preprocess_frame, detect_batch, is_tuned)
