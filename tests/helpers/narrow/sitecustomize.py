"""A start-up hook that narrows `resnet18` in subprocesses of the `narrow_resnet18` fixture."""

import dataclasses
import functools

from epic_train.models.backbones import BACKBONES, resnet

NARROW_RESNET18 = functools.partial(
    resnet.ResNet3d, dataclasses.replace(resnet.LAYOUTS["resnet18"], base_width=8)
)

if __name__ == "sitecustomize":
    BACKBONES["resnet18"] = NARROW_RESNET18
