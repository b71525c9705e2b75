"""Large outputs of the native back end use pages that are cached for the next step."""

import io

import pytest
import torch

import tilefuse
from tests.support.process import output_of
from tilefuse import _C, check
from tilefuse.backends.native import runtime

pytestmark = [pytest.mark.unpoisoned, pytest.mark.only_on("native"), pytest.mark.per_backend]
SHAPE = 5, 1024, 1024  # 20 MiB


@pytest.fixture(autouse=True)
def _keep_64_mib():
    earlier = _C.keep_pages(0)
    _C.keep_pages(64 << 20)
    yield
    _C.keep_pages(earlier)


def test_the_next_output_reuses_the_pages_of_a_freed_one(target):
    first = runtime.empty(SHAPE)
    address = first.data_ptr()
    del first
    elsewhere = torch.empty(SHAPE)  # would take the address, had it gone back to the system
    assert runtime.empty(SHAPE).data_ptr() == address != elsewhere.data_ptr()


def test_a_view_keeps_its_pages_from_being_reused(target):
    row = runtime.empty(SHAPE).fill_(1)[2]
    runtime.empty(SHAPE).fill_(2)
    assert row.eq(1).all()


def test_such_an_output_is_an_ordinary_tensor(target):
    tokens = torch.randn(SHAPE, requires_grad=True)
    keep = torch.stack([torch.randperm(1024) for _ in range(5)])
    for _ in range(2):  # the second time on used pages
        tokens.grad = None
        visible = tilefuse.gather_tokens(tokens, keep)
        visible.mul_(2).sum().backward()
        assert torch.equal(visible, 2 * tilefuse.reference.gather_tokens(tokens, keep))
        assert tokens.grad.eq(2).all()
    torch.save(tokens.grad, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).eq(2).all()
    assert tokens.grad.share_memory_().eq(2).all()


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("gather_tokens", {"batch": 64, "length": 70, "kept": 65, "width": 1024}),
        ("scatter_tokens", {"batch": 64, "length": 70, "kept": 5, "width": 1024}),
        ("masked_mse", {"batch": 32, "grid": (14, 14), "patch": 16}),
        ("dino_loss", {"batch": 16, "prototypes": 65536, "views": 4}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_outputs_written_with_streaming_stores(target, op, sizes):
    call = check.sample(op, **sizes)
    results = call.results()
    assert max(x.numel() for x in results.values()) >= 4 << 20
    torch.testing.assert_close(results, call.results(getattr(tilefuse.reference, op)), rtol=1e-4, atol=1e-5)


def test_the_limit_comes_from_the_environment():
    code = "from tilefuse.backends.native import runtime; print(runtime._C.keep_pages(0))"
    assert int(output_of(code, TILEFUSE_KEEP_MIB="3")) == 3 << 20


def test_a_limit_that_is_not_a_number_is_refused(monkeypatch):
    monkeypatch.setenv("TILEFUSE_KEEP_MIB", "1 GiB")
    with pytest.raises(ValueError, match="TILEFUSE_KEEP_MIB must be a whole number"):
        runtime._kept_bytes()
