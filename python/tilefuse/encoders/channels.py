"""Encoders that take RGB and pass a subset of the channels, such as Lab's L, to each of their branches."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from tilefuse.reference.precision import widen
from tilefuse.views.color import rgb_to_lab
from tilefuse.views.view import mean_and_std

NUM_CHANNELS = {"l": 1, "ab": 2, "rgb": 3, "hha": 3}
LAB_UNIT = 50  # a branch sees L / 50 - 1, or ab / 50

# timm reads this when the architecture is registered.
default_cfgs = {"tilefuse_channels": {"num_classes": 0, "first_conv": None, "classifier": None}}


def lab_channels(images: Tensor) -> dict[str, Tensor]:
    """Converts normalised RGB (B, 3, H, W) to the branch inputs "l" (B, 1, H, W) and "ab" (B, 2, H, W)."""
    device = images.device.type
    has_autocast = torch.amp.is_autocast_available(device)
    with torch.autocast(device, enabled=False) if has_autocast else contextlib.nullcontext():
        widened = widen(images)
        mean, std = mean_and_std(widened)
        lab = rgb_to_lab((widened * std + mean).clamp(0, 1)) / LAB_UNIT
    return {"l": (lab[:, :1] - 1).to(images.dtype), "ab": lab[:, 1:].to(images.dtype)}


class ChannelEncoder(nn.Module):
    """One timm convnet per name in `inputs`. Their features are concatenated, in that order.

    `branches[name]` is a complete timm model that takes that branch's channels. An RGB image has no depth, so
    an "hha" branch is stored and saved, but is not part of `forward` or `num_features`.
    """

    in_chans, num_classes = 3, 0

    def __init__(
        self,
        inputs: Sequence[str] = ("l",),
        branch: str = "resnet18",
        branch_args: Mapping[str, Any] | None = None,
        in_chans: int = 3,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        self.visible = [name for name in inputs if name != "hha"]
        if not self.visible or len(set(inputs) & set(NUM_CHANNELS)) != len(inputs):
            raise ValueError(
                f"inputs must be different names from {', '.join(NUM_CHANNELS)}, and not hha alone; "
                f"got {inputs!r}"
            )
        if (in_chans, num_classes) != (3, 0):
            raise ValueError("this encoder takes RGB and has no classifier: in_chans is 3, num_classes is 0")
        self.branches: Any = nn.ModuleDict(
            {
                name: timm.create_model(
                    branch, num_classes=0, in_chans=NUM_CHANNELS[name], **branch_args or {}
                )
                for name in inputs
            }
        )
        first: Any = self.branches[self.visible[0]]
        count = len(self.visible)
        self.num_features = self.head_hidden_size = count * first.num_features
        self.feature_info = [
            info
            | {"num_chs": count * info["num_chs"], "module": f"branches.{self.visible[0]}.{info['module']}"}
            for info in first.feature_info
        ]

    def split(self, images: Tensor) -> dict[str, Tensor]:
        """Converts normalised RGB (B, 3, H, W) to each branch's input."""
        inputs = {"rgb": images} | ({} if self.visible == ["rgb"] else lab_channels(images))
        return {name: inputs[name] for name in self.visible}

    def forward_features(self, images: Tensor) -> Tensor:
        """The branches' last feature maps, concatenated: (B, num_features, h, w)."""
        return _cat_channels(
            [self.branches[name].forward_features(x) for name, x in self.split(images).items()]
        )

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        chunks = zip(self.visible, maps.chunk(len(self.visible), dim=1), strict=True)
        return _cat_channels(
            [self.branches[name].forward_head(x, pre_logits=pre_logits) for name, x in chunks]
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_intermediates(
        self, images: Tensor, indices: Any = None, *, intermediates_only: bool = False, **options: Any
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """timm's `forward_intermediates`, with the branches' feature maps concatenated at each stage."""
        outputs = [
            self.branches[name].forward_intermediates(
                x, indices, intermediates_only=intermediates_only, **options
            )
            for name, x in self.split(images).items()
        ]
        last, stages = ((), outputs) if intermediates_only else zip(*outputs, strict=True)
        maps = [_cat_channels(stage) for stage in zip(*stages, strict=True)]
        return maps if intermediates_only else (_cat_channels(last), maps)


def _cat_channels(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)


@timm.models.register_model
def tilefuse_channels(pretrained: bool = False, **arguments: Any) -> ChannelEncoder:
    """Registers `ChannelEncoder` with timm, so that `timm.create_model` can build and load it."""
    return timm.models.build_model_with_cfg(ChannelEncoder, "tilefuse_channels", pretrained, **arguments)
