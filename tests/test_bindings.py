"""How tilefuse._C converts a kernel's arguments and exceptions."""

import pytest
import torch

from tilefuse import _C

Z, COEFFICIENTS = torch.ones(2, 3), torch.ones(3, 4)


@pytest.mark.parametrize(
    "arguments",
    [(Z, COEFFICIENTS), (Z, COEFFICIENTS, Z, Z), (Z, "text", Z), (Z.double(), COEFFICIENTS, Z)],
    ids=["too few", "too many", "not a tensor", "float64"],
)
def test_bad_arguments_raise_type_error(arguments):
    with pytest.raises(TypeError, match="poly_forward"):
        _C.poly_forward(*arguments)


def test_an_index_out_of_range_raises_index_error():
    with pytest.raises(IndexError, match=r"keep\[0, 0\] is 2"):
        _C.gather_tokens_forward(Z[None], torch.tensor([[2]]), None, torch.empty(1, 1, 3))


def test_a_tensor_without_storage_raises_torchs_error():
    with pytest.raises(RuntimeError, match="meta"):
        _C.poly_forward(Z.to("meta"), COEFFICIENTS, torch.empty(2, 3))
