"""VideoMAE, a video encoder that is pretrained as a masked autoencoder."""

from epic_common.models.encoders.base import Encoder


class VideoMae(Encoder):
    MODEL_CLASS = "VideoMAEModel"
    PRETRAINING_LEVEL = 3
