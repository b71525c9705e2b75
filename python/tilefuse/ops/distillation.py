"""The earlier home of `from_logits`."""

from tilefuse.ops.dino_loss import from_logits

__all__ = ["from_logits"]
