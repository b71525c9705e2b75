"""matplotlib figures of training and evaluation results."""
