"""Text for messages, tables and figures."""

MEASURES = {"top1": "top-1", "top5": "top-5", "miou": "mIoU", "map": "mAP", "map50": "mAP50"}  # by JSON key


def printable(text: object) -> str:
    """`text` with control characters and undecodable bytes escaped, so it is safe on a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))
