import collections

import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

import tilefuse
from tests.support.accuracy import assert_same_bits
from tilefuse.nn import NTXentLoss, Queue


def test_a_queue_of_5_fed_1_to_6_in_twos_holds_2_to_6():
    queue = Queue(5, 1)
    for keys in torch.arange(1.0, 7).view(3, 2, 1):
        queue.enqueue(keys)
    assert queue.oldest_first().flatten().tolist() == [2, 3, 4, 5, 6]


@given(size=strategies.integers(0, 7), batches=strategies.lists(strategies.integers(0, 20), max_size=5))
def test_it_is_a_fifo_for_any_batch_sizes(size, batches):
    queue = Queue(size, 1)
    expected = collections.deque(queue.oldest_first().tolist(), maxlen=size)
    for keys in torch.arange(2.0, 2 + sum(batches))[:, None].split(batches) if batches else ():
        queue.enqueue(keys)
        expected.extend(keys.tolist())
        assert queue.oldest_first().tolist() == list(expected)


@pytest.mark.above_kernels
def test_the_loss_uses_the_bank_from_before_the_enqueue(device):
    criterion = NTXentLoss(memory_bank_size=(5, 4)).to(device)
    for batch in (2, 2, 2, 9):
        before = criterion.memory_bank.oldest_first()
        query, key = torch.randn(2, batch, 4, device=device, requires_grad=True)
        losses = criterion(query, key), tilefuse.reference.info_nce(query, key, before, temperature=0.5)
        assert_close(*losses)
        assert_close(*(torch.autograd.grad(loss, [query, key]) for loss in losses))
        after = torch.cat([before, torch.nn.functional.normalize(key)])[-5:]
        assert_close(criterion.memory_bank.oldest_first(), after)
        assert not criterion.memory_bank.bank.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "reference"])
@pytest.mark.parametrize("normalize", [True, False])
def test_keys_may_be_enqueued_before_the_backward_pass(normalize, dtype, unforced):
    queue = Queue(5, 4).to(dtype)
    query, key = torch.randn(2, 3, 4, dtype=dtype, requires_grad=True)
    banks = queue.negatives(key), queue.oldest_first()
    losses = [tilefuse.info_nce(query, key, bank, temperature=1, normalize=normalize) for bank in banks]
    queue.enqueue(key)
    assert_close(*(torch.autograd.grad(loss, query) for loss in losses))


def test_the_first_keys_set_the_width_and_the_device():
    queue = Queue(6)
    negatives = queue.negatives(torch.zeros(2, 3))
    assert negatives is queue.bank
    assert_close(negatives.norm(dim=1), torch.ones(6))
    with pytest.raises(ValueError, match=r"keys must have shape \(B=2, D=3\)"):
        queue.enqueue(torch.zeros(2, 4))
    queue.enqueue(torch.zeros(2, 3, device="meta"))
    assert all(x.is_meta for x in queue.buffers())


def test_a_state_loads_whichever_side_knows_the_width():
    known, unknown = Queue(6, 3), Queue(6)
    known.enqueue(torch.ones(2, 3))
    blank = Queue(6).state_dict()
    unknown.load_state_dict(known.state_dict())
    assert_same_bits(unknown.state_dict(), known.state_dict())
    known.load_state_dict(blank)
    assert_close(known.bank.norm(dim=1), torch.ones(6))
    assert known.bank_ptr == 0


def test_a_state_that_does_not_fit_is_refused():
    with pytest.raises(RuntimeError, match="size mismatch for bank"):
        Queue(5).load_state_dict(Queue(6, 3).state_dict())
    with pytest.raises(RuntimeError, match="Missing key"):
        Queue(5, 3).load_state_dict({})
    with pytest.raises(RuntimeError, match=r"Missing key.*bank_ptr"):
        NTXentLoss(memory_bank_size=(5, 3)).load_state_dict({"memory_bank.bank": torch.zeros(5, 3)})
