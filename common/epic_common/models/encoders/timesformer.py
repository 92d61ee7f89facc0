"""TimeSformer, a video encoder with divided space-time attention."""

from torch import Tensor

from epic_common.models.encoders.base import Encoder


class Timesformer(Encoder):
    MODEL_CLASS = "TimesformerModel"
    PRETRAINING_LEVEL = 2

    def reshape_to_maps(self, tokens: Tensor, grid_size: int) -> Tensor:
        # A class token comes first, and time is the innermost axis of the other tokens.
        maps: Tensor = tokens[:, 1:].unflatten(1, (grid_size, grid_size, -1))
        return maps.permute(0, 4, 3, 1, 2)
