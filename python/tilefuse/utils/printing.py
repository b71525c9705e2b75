"""Text for messages, tables and figures."""

MEASURES = {
    "top1": "top-1",
    "top5": "top-5",
    "miou": "mIoU",
    "map": "mAP",
    "map50": "mAP50",
    "box_map": "box mAP",
    "map_voc07": "11-point mAP",
}  # by JSON key
SECONDS_BETWEEN_LINES = 15  # of progress, where the output is no terminal


def printable(text: object) -> str:
    """`text` with control characters and undecodable bytes escaped, so it is safe on a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def first_line(error: BaseException) -> str:
    """The start of a long error, for a message of one line."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
