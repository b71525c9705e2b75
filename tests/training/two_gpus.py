"""What each GPU of test_ranks.py does, in the folder that it is given."""

import os
import sys

import torch
import torch.distributed as dist

import tilefuse
from tests.training import sharded

os.chdir(sys.argv[1])
for name in sharded.METHODS:
    sharded.fit(name, f"{name}-ddp", device="cuda")
    sharded.fit(name, f"{name}-fsdp", device="cuda", fsdp=True)

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
rows = torch.randn(2, 4 + dist.get_rank(), 16, device=device, requires_grad=True)
for mode in ("default", "error"):  # the first call compiles the kernels
    torch.cuda.set_sync_debug_mode(mode)
    tilefuse.nt_xent(*rows, group=dist.group.WORLD).backward()
torch.cuda.set_sync_debug_mode("default")
dist.destroy_process_group()
