"""A linear classifier for each head: verb, noun, action."""

from collections.abc import Mapping

from torch import Tensor, nn

from epic_common.config import Head


class Heads(nn.ModuleDict):
    """The linear classifiers by head name. `sizes` gives the class count of each."""

    def __init__(self, width: int, class_counts: Mapping[Head, int]) -> None:
        super().__init__()
        for head, class_count in class_counts.items():
            self[head] = classifier = nn.Linear(width, class_count)
            nn.init.normal_(classifier.weight, std=0.01)
            nn.init.zeros_(classifier.bias)

    def forward(
        self, fused_features: Tensor | Mapping[str, Tensor], dropout_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return each head's logits (B, classes) for `fused_features`.

        `fused_features` is (B, width), or a dict with one such tensor for each head.
        `dropout_mask` (B, width) is already scaled. The trainer samples it for the full batch,
        so that it does not depend on the division into micro-batches.
        """
        logits = {}
        for head, classifier in self.items():
            features = (
                fused_features if isinstance(fused_features, Tensor) else fused_features[head]
            )
            logits[head] = classifier(features if dropout_mask is None else features * dropout_mask)
        return logits
