"""The models and accuracies of Wang et al. (2019), arXiv 1906.09383v1, on EK-55, in percent."""

from typing import Literal, NamedTuple

from epic_common.config import Features, RunConfig, Task

FEATURES_BY_WIDTH: dict[int, Features] = {1024: "head", 2048: "backbone"}
_BACKBONE_TITLES = {"resnet50-hara": "ResNet-50", "resnext101": "ResNeXt-101", "i3d": "I3D"}
RESNET50_SUBSTITUTE = "resnet50"
"""The replacement for Hara's ResNet-50, whose weights require a manual download."""


class PaperModel(NamedTuple):
    """A model in the paper's tables. `object_width` is 0 if it uses no object features."""

    task: Task
    backbone: str
    fusion: str = "none"
    object_width: int = 0
    modality: Literal["rgb", "flow"] = "rgb"

    @property
    def title(self) -> str:
        backbone = _BACKBONE_TITLES[self.backbone]
        if self.backbone == "i3d":
            backbone += " RGB" if self.modality == "rgb" else " flow"
        if not self.object_width:
            return backbone
        fusion = "concatenated" if self.fusion == "concat" else self.fusion.upper()
        return f"{backbone}, {self.object_width}-d, {fusion}"

    def matches_run(self, run: RunConfig) -> bool:
        """Return whether `run` has this task, backbone, fusion, object features and modality."""
        backbone = run.model_locations.get("backbone")
        backbone = "resnet50-hara" if backbone == RESNET50_SUBSTITUTE else backbone
        features = run.detector and run.detector.features
        return (run.task, backbone, run.fusion, features, "flow" if run.flow_method else "rgb") == (
            self.task,
            self.backbone,
            self.fusion,
            FEATURES_BY_WIDTH.get(self.object_width),
            self.modality,
        )


class Accuracy(NamedTuple):
    top1: float
    top5: float | None = None


# Tables 2 and 3, and Table 1's concatenation. Table 1 gives no width, and its GFA is 2048-d.
MODEL_ACCURACIES = {
    PaperModel("verb", "resnet50-hara"): Accuracy(55.62, 81.60),
    PaperModel("verb", "resnext101"): Accuracy(57.43, 81.46),
    PaperModel("verb", "i3d"): Accuracy(59.38, 82.78),
    PaperModel("verb", "i3d", modality="flow"): Accuracy(56.65, 80.79),
    PaperModel("verb", "resnet50-hara", "gfa-a", 1024): Accuracy(57.61, 82.64),
    PaperModel("noun", "resnet50-hara"): Accuracy(25.07, 46.84),
    PaperModel("noun", "resnext101"): Accuracy(25.68, 46.52),
    PaperModel("noun", "i3d"): Accuracy(27.92, 52.85),
    PaperModel("noun", "resnet50-hara", "gfa-a", 1024): Accuracy(31.79, 56.80),
    PaperModel("noun", "resnet50-hara", "gfa-a", 2048): Accuracy(32.99, 57.81),
    PaperModel("noun", "resnext101", "gfa-a", 1024): Accuracy(30.79, 56.69),
    PaperModel("noun", "i3d", "gfa-b", 1024): Accuracy(31.14, 58.42),
    PaperModel("noun", "i3d", "gfa-b", 2048): Accuracy(34.13, 60.36),
    PaperModel("noun", "resnet50-hara", "concat", 2048): Accuracy(29.74),
    PaperModel("noun", "i3d", "concat", 2048): Accuracy(23.97),
}
ENSEMBLE_MEMBERS = [model for model in MODEL_ACCURACIES if model.fusion != "concat"]
"""The five verb models and eight noun models of Tables 2 and 3."""
TWO_STREAM_ACCURACY = Accuracy(61.44, 83.60)
# Table 4.
ENSEMBLE_ACCURACIES = {
    "verb": Accuracy(63.15, 84.57),
    "noun": Accuracy(39.09, 65.00),
    "action": Accuracy(27.68, 48.07),
}
REWEIGHTED_ACCURACY = Accuracy(28.98, 49.78)
TEST_ACCURACIES = {
    "seen kitchens": (Accuracy(69.80, 90.95), Accuracy(52.27, 76.71), Accuracy(41.37, 63.59)),
    "unseen kitchens": (Accuracy(59.68, 82.69), Accuracy(34.14, 62.38), Accuracy(25.06, 45.95)),
}
"""The verb, noun and action accuracies on each test split."""
