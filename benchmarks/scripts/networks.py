"""The paper's model, built from pytorchvideo and `torch.nn`, and its training step."""

import torch
from torch import nn
from torch.nn import functional


def create_resnet50():
    """Return pytorchvideo's `i3d_r50` without its head, so that it outputs feature maps."""
    torch.jit.script = lambda function: function  # fvcore requires it, and PyTorch removed it.
    from pytorchvideo.models.hub import i3d_r50

    model = i3d_r50()
    del model.blocks[-1]
    return model


class Classifier(nn.Module):
    """A backbone, GFA-A if `object_width` is not 0, and a linear head."""

    def __init__(self, backbone, clip_width, object_width, class_count):
        super().__init__()
        width = clip_width + object_width
        self.backbone = backbone
        self.head = nn.Linear(width, class_count)
        self.gate = nn.Linear(width, width) if object_width else None

    def forward(self, clips, object_features=None):
        features = self.backbone(clips)
        features = features.mean(dim=(2, 3, 4)) if features.ndim == 5 else features
        if self.gate:
            scaled_objects = functional.normalize(object_features) * features.norm(
                dim=1, keepdim=True
            )
            features = torch.cat([features, scaled_objects], dim=1)
            features = self.gate(features).sigmoid() * features
        return self.head(functional.dropout(features, training=self.training))


def create_optimizer(model, learning_rate=0.003):
    return torch.optim.SGD(
        model.parameters(), learning_rate, momentum=0.9, weight_decay=1e-4, fused=True
    )


def run_training_step(model, optimizer, autocast, labels, *inputs):
    """Update `model` on one batch with gradient clipping, and return the detached loss."""
    with autocast():
        loss = functional.cross_entropy(model(*inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5)
    optimizer.step()
    return loss.detach()
