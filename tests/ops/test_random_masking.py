import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse

PATTERNS = ["random", "block", "grid"]
each_pattern = pytest.mark.parametrize("pattern", PATTERNS)


def draw(batch, grid, ratio=0.75, pattern="random", seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    return tilefuse.random_masking(batch, grid, ratio, pattern=pattern, generator=generator, **options)


@given(st.integers(0, 5), st.integers(1, 17), st.integers(1, 17), st.floats(0, 1), st.sampled_from(PATTERNS))
def test_keep_lists_each_visible_patch_once(batch, rows, columns, ratio, pattern):
    keep, mask = draw(batch, (rows, columns), ratio, pattern)
    kept = int(rows * columns * (1 - ratio))
    assert (keep.dtype, keep.shape) == (torch.int64, (batch, kept))
    assert (mask.dtype, mask.shape) == (torch.bool, (batch, rows * columns))
    assert torch.equal(keep.sort().values, (~mask).nonzero()[:, 1].view(batch, kept))


@pytest.mark.parametrize(("ratio", "kept"), [(0, 196), (0.6, 78), (0.75, 49), (0.9, 19), (1, 0)])
def test_as_many_patches_are_kept_as_in_mae(ratio, kept):
    assert draw(2, (14, 14), ratio)[0].shape == (2, kept)


@each_pattern
def test_the_masks_depend_only_on_the_generator(device, pattern):
    state = torch.get_rng_state()
    keep, mask = draw(8, (6, 8), pattern=pattern, device=device)
    assert keep.device.type == mask.device.type == device
    assert torch.equal(keep.cpu(), draw(8, (6, 8), pattern=pattern)[0])
    assert not torch.equal(mask.cpu(), draw(8, (6, 8), pattern=pattern, seed=1)[1])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("pattern", ["random", "grid"])
def test_every_patch_is_hidden_equally_often(pattern):
    fraction = draw(4000, (4, 6), pattern=pattern)[1].float().mean(0)
    assert (fraction - 0.75).abs().max() < 0.03  # 4.4 standard errors


def test_the_grid_keeps_every_second_row_and_column():
    visible = ~draw(16, (6, 10), 0.75, "grid")[1].view(16, 3, 2, 5, 2)
    assert (visible.sum((2, 4)) == 1).all()
    assert (visible == visible[:, :1, :, :1]).all()


def test_half_a_grid_is_a_chequerboard():
    mask = draw(16, (6, 10), 0.5, "grid")[1].view(16, 6, 10)
    assert mask.diff(dim=1).all()
    assert mask.diff(dim=2).all()


@pytest.mark.parametrize("ratio", [0.25, 0.5, 0.75])
def test_a_block_is_one_nearly_rectangular_piece(ratio):
    masks = draw(64, (14, 10), ratio, "block")[1].view(64, 14, 10)
    for mask in masks:
        rows, columns = mask.any(1), mask.any(0)
        assert rows.nonzero().flatten().diff().eq(1).all()
        assert columns.nonzero().flatten().diff().eq(1).all()
        assert mask[rows][:, columns][1:-1, 1:-1].all()
    assert len(masks.unique(dim=0)) > 32


@each_pattern
def test_it_compiles_into_one_graph(pattern):
    compiled = torch.compile(tilefuse.random_masking, fullgraph=True, backend="aot_eager")
    for batch in (4, 3):
        torch.manual_seed(0)
        expected = tilefuse.random_masking(batch, (4, 6), pattern=pattern)
        torch.manual_seed(0)
        torch.testing.assert_close(compiled(batch, (4, 6), pattern=pattern), expected)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch": -1}, ValueError, "batch must be at least 0"),
        ({"batch": 2.0}, TypeError, "batch must be an integer"),
        ({"grid": 196}, TypeError, r"grid must be \(rows, columns\)"),
        ({"grid": (4, 0)}, ValueError, "grid's columns must be at least 1"),
        ({"ratio": 75}, ValueError, "ratio must be between 0 and 1"),
        ({"ratio": torch.nan}, ValueError, "ratio must be between 0 and 1"),
        ({"pattern": "stripes"}, ValueError, "pattern must be one of 'random', 'block', 'grid'"),
    ],
)
def test_wrong_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        tilefuse.random_masking(**{"batch": 2, "grid": (4, 4)} | arguments)
