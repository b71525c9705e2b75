"""Which networks the CUDA C++ dual stream takes. Imports without the compiled module."""

from collections.abc import Sequence

from torch import Tensor

from tilefuse import backends

# The kernels' limits, from the layout in csrc/cuda/arguments.h.
MAX_LAYERS = 8
MAX_WIDTH = 128
MAX_STREAM_FLOATS = 8000

# The kernels save launches but use no tensor cores. By instruction count, a forward pass of this many
# multiply-adds and its backward pass take an H100 about 0.1 ms, which is about the launch overhead saved.
MAX_MULTIPLY_ADDS = 2**27


def unsupported_reason(x: Tensor, weights: Sequence[Tensor]) -> str | None:
    """Why the kernels cannot run this network, or (unless forced) would be slower. Otherwise None."""
    if len(weights) > MAX_LAYERS:
        return f"the network has more than {MAX_LAYERS} layers"
    batch, features = x.shape
    widest, neurons, connections = features, 0, 0
    for weight in weights:
        width, inputs = weight.shape
        widest, neurons, connections = max(widest, width), neurons + width, connections + width * inputs
    if widest > MAX_WIDTH:
        return f"the input or a layer is wider than {MAX_WIDTH}"
    columns = (features // 4 + 1) * 4  # the values and the Jacobian, in groups of four
    if (neurons + widest) * columns > MAX_STREAM_FLOATS:
        return "a sample's Jacobians do not fit in shared memory: the network is too wide for so many inputs"
    if backends.forced() != "cuda" and batch * connections * columns > MAX_MULTIPLY_ADDS:
        return "tensor cores suit a batch of this size better"
    return None
