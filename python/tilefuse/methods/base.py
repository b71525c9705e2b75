"""What the training loop asks of a method."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Batch = tuple[Tensor, ...]


class Method(nn.Module):
    """A batch's loss is `method(*method.views(batch, generator))`.

    All that a run must keep is in the state_dict. Parameters that need no gradient, such as a teacher's, are
    not optimised. Where torch.distributed is initialised, a method shares its negatives and centres itself.
    """

    # Autocast's dtype while the loop calls `views` on a GPU, else None. Views that go straight into an
    # encoder can be made in it, which spares a cast. Targets and colour conversions need float32.
    view_dtype: torch.dtype | None = None

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """The arguments of `forward`. By default, the batch itself."""
        return batch

    def before_step(self, progress: float) -> None:
        """Sets what follows a schedule. `progress` runs from 0 at the first step towards 1."""

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        """Adds a step's gradients to `.grad`, and returns its loss. It is called under the run's autocast.

        `replica` is this method, perhaps inside DistributedDataParallel.
        """
        loss = replica(*views)
        with torch.autocast(loss.device.type, enabled=False):
            (loss if scaler is None else scaler.scale(loss)).backward()
        return loss.detach()

    def after_step(self) -> None:
        """Follows the optimizer's step, as a teacher's update does."""

    def metrics(self) -> dict[str, float]:
        """Figures of the last step, for the log."""
        return {}

    def warning(self) -> str | None:
        """What the user should know of the last `metrics`, such as a collapse."""
        return None

    def trained_encoder(self) -> nn.Module:
        """The network that a run exports and evaluates."""
        return self.get_submodule("encoder")

    def pictures(self, batch: Batch, generator: torch.Generator) -> "dict[str, Figure]":
        """What the method has learned, shown on these samples, by file name without a suffix."""
        return {}
