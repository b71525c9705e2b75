"""The interface between a training method and the training loop."""

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tilefuse.data import Images

Batch = tuple[Tensor, ...]


class Method(nn.Module):
    """Base class of training methods. A batch's loss is `method(*method.views(batch, generator))`.

    A subclass defines `forward`, which returns the loss, and usually `views`. The other methods are optional
    hooks. A checkpoint stores only the `state_dict`. Parameters with `requires_grad=False`, such as a
    teacher's, are not optimised. Under `torch.distributed`, the method itself gathers whatever its loss needs
    from the other processes, such as negatives.

    Attributes:
        view_dtype: The autocast dtype while the loop calls `views` on a GPU, and otherwise None. Making views
            in this dtype saves a cast if only the encoder reads them. Targets and colour conversions need
            float32.

    Example:
        >>> import torch
        >>> from tilefuse.methods import Method
        >>> class Denoising(Method):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder, self.decoder = torch.nn.Linear(8, 4), torch.nn.Linear(4, 8)
        ...
        ...     def views(self, batch, generator):
        ...         (clean,) = batch
        ...         return clean + 0.1 * torch.randn(clean.shape, generator=generator), clean
        ...
        ...     def forward(self, noisy, clean):
        ...         return (self.decoder(self.encoder(noisy)) - clean).square().mean()
        >>> method = Denoising()
        >>> method(*method.views((torch.randn(16, 8),), torch.Generator())).shape
        torch.Size([])
        >>> method.trained_encoder()
        Linear(in_features=8, out_features=4, bias=True)
    """

    view_dtype: torch.dtype | None = None

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Turns a batch into the arguments of `forward`, with random numbers from `generator` only.

        The default returns the batch unchanged.
        """
        return batch

    def precompute(self, images: "Images", device: torch.device) -> Iterator[tuple[Tensor, Tensor]] | None:
        """Computes a fixed target for each image, such as a teacher's features, once before a run.

        Returns:
            None, or an iterator of targets (B, D) and their indices in `images` (B,). Each batch that
            `views` gets is then `(pixels, sizes, targets)`.
        """
        return None

    def prepare_targets(self, targets: Tensor) -> Tensor:
        """Called once with all of `precompute`'s targets (N, D), where an unreadable image has zeros."""
        return targets

    def before_step(self, progress: float) -> None:
        """Updates scheduled values. `progress` is the fraction of the run completed, from 0."""

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        """Runs the forward and backward passes of one step. It is called under the run's autocast.

        Args:
            replica: This method, possibly wrapped in DistributedDataParallel.
            views: The output of `views`.
            scaler: The gradient scaler for float16, or None.

        Returns:
            The detached loss. The gradients are accumulated in `.grad`.
        """
        loss = replica(*views)
        with torch.autocast(loss.device.type, enabled=False):
            (loss if scaler is None else scaler.scale(loss)).backward()
        return loss.detach()

    def after_step(self) -> None:
        """Called after the optimizer's step, for example to update an EMA teacher."""

    def use_micro_batches(self, size: int, count: int) -> bool:
        """Called before training if each rank's batch is to run as `count` parts of at most `size` images.

        Returns:
            True if `backward` splits the batch itself, as a loss with in-batch negatives must. With False,
            the loop calls `views` and `backward` on each part, and accumulates the gradients.
        """
        return False

    def graph_key(self) -> Hashable | None:
        """The Python values that `backward` uses, such as a temperature. None if it cannot be captured.

        With `cuda_graphs`, a captured `backward` is replayed while this stays equal. So it must read no
        tensor's value on the host, and must update buffers in place.
        """
        return None

    def metrics(self) -> dict[str, float]:
        """Returns the last step's metrics, for the log."""
        return {}

    def warning(self) -> str | None:
        """Returns a warning for the user, such as that training has collapsed, or None."""
        return None

    def trained_encoder(self) -> nn.Module:
        """Returns the network that a run exports and evaluates. The default is `self.encoder`."""
        return self.get_submodule("encoder")

    def pictures(self, batch: Batch, generator: torch.Generator) -> "dict[str, Figure]":
        """Returns figures of the method's outputs on this batch, keyed by file name without a suffix."""
        return {}
