import torch

from tests.kernels.case import Case, empty


def later_steps(dtype):
    from tilefuse.kernels import sinkhorn

    logits, temperature = empty(256, 65536, dtype=dtype), empty()
    sinkhorn.assign(logits, sinkhorn.column_logs(logits, empty(65536), temperature), temperature)


def first_step(dtype):
    from tilefuse.kernels import sinkhorn

    sinkhorn.column_logs(empty(256, 65536, dtype=dtype), None, empty())


CASES = [Case("benchmark", later_steps), Case("first", first_step, (torch.bfloat16,), ("sm_90",))]
