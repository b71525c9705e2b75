"""Processes that run a function as the ranks of one group."""

import concurrent.futures
import datetime
import functools
import multiprocessing
import os
import pickle
import sys

import pytest
import torch
import torch.distributed as dist

from tilefuse import backends

# Rows on each rank, by world size.
BATCHES = {
    "equal": {2: (4, 4), 3: (3, 3, 3)},
    "uneven": {2: (2, 5), 3: (4, 2, 3)},
    "one row": {2: (1, 3), 3: (1, 1, 2)},
    "empty": {2: (0, 4), 3: (3, 0, 2)},
}


assert_near = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def samples(count):
    """A whole batch, (count, 4 views, 5), the same on every rank."""
    return torch.randn(count, 4, 5, generator=torch.Generator().manual_seed(count))


def only(size):
    """Runs a test at this world size only."""
    return pytest.mark.parametrize("world", [size], ids="{}-ranks".format, indirect=True)


def own_rows(batches, group=None):
    """This rank's part of the whole batch."""
    rank = dist.get_rank(group)
    return slice(sum(batches[:rank]), sum(batches[: rank + 1]))


def _join(rank, size, file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    backends._forced.name = None
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=file.as_uri(), rank=rank, world_size=size, timeout=timeout)


def _call(request):
    function, arguments = pickle.loads(request)
    try:
        return pickle.dumps(function(*arguments))
    except BaseException:
        dist.destroy_process_group()  # so that the others do not wait
        raise


class World:
    def __init__(self, size, file):
        self.size, self.closed = size, False
        # The server imports PyTorch once, and the ranks are forked from it. DDP imports the compiler.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "tilefuse"])
        self._ranks = [
            concurrent.futures.ProcessPoolExecutor(1, context, _join, (rank, size, file))
            for rank in range(size)
        ]

    def run(self, function, *arguments):
        """Each rank's `function(*arguments)`. Tensors travel as copies, not in shared memory."""
        futures = [rank.submit(_call, pickle.dumps((function, arguments))) for rank in self._ranks]
        for future in concurrent.futures.as_completed(futures):
            if future.exception():
                self.close()
                raise future.exception()
        return [pickle.loads(future.result()) for future in futures]

    def close(self):
        self.closed = True
        for rank in self._ranks:
            rank.shutdown()
