"""Sizes at the edges of the CUDA C++ dual stream, as (batch, widths). The first width is the input's."""

AT_THE_LIMITS = [
    (2, (8, 128, 127, 97)),  # weights that take several panels, the last one short
    (2, (3, 9, 5, 8, 1, 7, 6, 2, 4)),  # the most layers
    (2, (31, 63, 64, 59)),  # shared memory full to the last byte
    (2, (79, 21)),  # the same, mostly with the input's stream
]
# One step further than those.
PAST_THE_LIMITS = {
    "wider than 128": (8, 129),
    "more than 8 layers": (3,) * 10,
    "shared memory": (31, 63, 64, 60),
}
MORE_SAMPLES_THAN_BLOCKS = (801, (5, 9, 3))
