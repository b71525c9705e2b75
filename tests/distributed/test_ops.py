"""With `group`, the ranks together compute what one process does on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import tilefuse
from tests.distributed.ranks import BATCHES, assert_near, only, own_rows, samples


class Model(nn.Module):
    """Samples (B, 4 views, 5) -> features (4, B, 6) -> one of the losses below."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.loss = LOSSES[name]
        self.encoder = nn.Linear(5, 6)
        if any(x in name for x in ("nce", "xent", "siglip", "supcon")):
            self.temperature = nn.Parameter(torch.tensor(0.4))
        self.weight = nn.Parameter(torch.randn(7, 6)) if "head" in name or "negatives" in name else None
        self.center, self.teacher_weight = torch.randn(7), torch.randn(7, 5)

    def forward(self, samples, group):
        views = samples.transpose(0, 1)
        return self.loss(self, self.encoder(views), views, group)


def contrastive(op, **options):
    return lambda model, z, _, group: op(z[0], z[1], temperature=model.temperature, group=group, **options)


def interleaved(model, z, _, group):
    return tilefuse.nt_xent(z[:2].transpose(0, 1).flatten(0, 1), temperature=model.temperature, group=group)


def with_negatives(model, z, _, group):
    return tilefuse.info_nce(z[0], z[1], model.weight, temperature=model.temperature, group=group)


def with_hard_negatives(model, z, _, group):
    options = {"temperature": model.temperature, "in_batch": True, "group": group}
    return tilefuse.info_nce(z[0], z[1], model.weight, **options)


def siglip(**options):
    def loss(model, z, _, group):
        scalars = {"scale": 1 / model.temperature, "bias": -model.temperature}
        return tilefuse.siglip_loss(z[0], z[1], **scalars, group=group, **options)

    return loss


def supcon(model, z, views, group):
    return tilefuse.supcon(z[0], views[0, :, 0].round().long(), temperature=model.temperature, group=group)


def with_fixed_keys(model, z, _, group):
    return tilefuse.info_nce(z[0], z[1].detach(), temperature=model.temperature, symmetric=True, group=group)


def distillation(op, with_head, select):
    """`select` makes the student, the teacher and any mask from the features and the samples."""

    def loss(model, z, views, group):
        student, teacher, *mask = select(z, views)
        options = {"student_temperature": 0.8, "teacher_temperature": 0.6, "group": group}
        if with_head:
            return op(student, teacher, model.weight, model.teacher_weight, model.center, *mask, **options)
        return op(student, teacher @ model.teacher_weight[:6].T, model.center[:6], *mask, **options)

    return loss


def crops(z, views):
    return z, views[:2]


def masked(z, views):
    mask = views[..., 0].T > 0.3  # (B, 4): the views stand in for patches
    return z.transpose(0, 1)[mask], views.transpose(0, 1)[mask], mask


LOSSES = {
    "nt_xent": contrastive(tilefuse.nt_xent),
    "nt_xent-sum": contrastive(tilefuse.nt_xent, reduction="sum"),
    "nt_xent-interleaved": interleaved,
    "info_nce": contrastive(tilefuse.info_nce),
    "info_nce-symmetric": contrastive(tilefuse.info_nce, symmetric=True),
    "info_nce-raw": contrastive(tilefuse.info_nce, symmetric=True, normalize=False, reduction="sum"),
    "info_nce-fixed-keys": with_fixed_keys,
    "info_nce-negatives": with_negatives,
    "info_nce-hard-negatives": with_hard_negatives,
    "siglip_loss": siglip(),
    "siglip_loss-sum": siglip(reduction="sum", normalize=False),
    "supcon": supcon,
    "dino_loss": distillation(tilefuse.dino_loss, False, crops),
    "dino_head_loss": distillation(tilefuse.dino_head_loss, True, crops),
    "ibot_loss": distillation(tilefuse.ibot_loss, False, masked),
    "ibot_loss-no-mask": distillation(tilefuse.ibot_loss, False, lambda *both: masked(*both)[:2]),
    "ibot_head_loss": distillation(tilefuse.ibot_head_loss, True, masked),
    "koleo": lambda model, z, _, group: tilefuse.koleo(z[0], group=group),
}


def step(model, batch, group):
    """The loss, and what all ranks should agree on: any further result, and the gradients."""
    model.zero_grad()
    output = model(batch, group)
    loss, *rest = output if isinstance(output, tuple) else (output,)
    loss.backward()
    return loss.detach(), [*rest, *(x.grad for x in model.parameters())]


def forced(backend):
    if backend == "mixed":
        backend = "reference" if dist.get_rank() == 1 else "native"
    return tilefuse.backend(backend)


def ddp_steps(name, splits, backend, group=None):
    group = group or dist.group.WORLD
    # From the second step on, a bucket for each parameter: DDP's collectives then come between the loss's.
    model = DistributedDataParallel(Model(name), process_group=group, bucket_cap_mb=1e-6)
    with forced(backend):
        return [step(model, samples(sum(batches))[own_rows(batches, group)], group) for batches in splits]


def assert_whole_batch(name, splits, ranks):
    for batches, steps in zip(splits, zip(*ranks, strict=True), strict=True):
        with tilefuse.backend("reference"):
            loss, shared = step(Model(name), samples(sum(batches)), None)
        assert_near(torch.stack([own for own, _ in steps]).mean(), loss, msg=lambda x, b=batches: f"{b}: {x}")
        for _, actual in steps:
            assert_near(actual, shared, msg=lambda x, b=batches: f"{b}: {x}")


@pytest.mark.parametrize("backend", ["native", "reference", "mixed"])
@pytest.mark.parametrize("name", LOSSES)
def test_ddp_gives_the_whole_batchs_gradients(name, backend, world):
    splits = [batches[world.size] for batches in BATCHES.values()] + [(0,) * (world.size - 1) + (1,)]
    assert_whole_batch(name, splits, world.run(ddp_steps, name, splits, backend))


def subgroup_steps(splits):
    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    group, splits = (single, [(3,)]) if dist.get_rank() == 1 else (pair, splits)
    return {name: ddp_steps(name, splits, "native", group) for name in LOSSES}


@only(3)
def test_subgroups_are_independent(world):
    splits = [(2, 5), (3, 0)]
    first, alone, last = world.run(subgroup_steps, splits)
    for name in LOSSES:
        assert_whole_batch(name, splits, [first[name], last[name]])
        assert_whole_batch(name, [(3,)], [alone[name]])


def by_row(rows, group):
    """Results with a first dimension of samples, and Sinkhorn's centre."""
    a, b = rows[:, 0], rows[:, 1]
    return [
        tilefuse.nt_xent(a, b, reduction="none", group=group).view(2, len(a)).T,
        tilefuse.info_nce(a, b, symmetric=True, reduction="none", temperature=0.5, group=group),
        tilefuse.siglip_loss(a, b, scale=3.0, reduction="none", group=group),
        tilefuse.supcon(a, b[:, 0] > 0, reduction="none", group=group),
        tilefuse.sinkhorn(a, temperature=0.5, group=group),
        tilefuse.sinkhorn(a.bfloat16(), temperature=0.5, iterations=1, group=group),
    ], tilefuse.sinkhorn_center(a, temperature=0.5, group=group)


def own_by_row(batches, backend):
    with forced(backend):
        return by_row(samples(sum(batches))[own_rows(batches)], dist.group.WORLD)


@pytest.mark.parametrize("backend", ["native", "reference", "mixed"])
@pytest.mark.parametrize("split", BATCHES)
def test_each_rank_gets_its_own_rows_of_the_losses_and_of_sinkhorn(split, backend, world):
    batches = BATCHES[split][world.size]
    parts, centers = zip(*world.run(own_by_row, batches, backend), strict=True)
    with tilefuse.backend("reference"):
        whole, center = by_row(samples(sum(batches)), None)
    assert_near([torch.cat(x) for x in zip(*parts, strict=True)], whole)
    assert_near(centers, (center,) * world.size)


def under_autocast(name, batches):
    with torch.autocast("cpu", torch.bfloat16):
        return ddp_steps(name, [batches], "native")[0]


@only(3)
@pytest.mark.parametrize("name", ["nt_xent", "info_nce-symmetric", "dino_head_loss", "koleo"])
def test_autocast(name, world):
    batches = BATCHES["empty"][3]
    ranks = world.run(under_autocast, name, batches)
    loss, shared = step(Model(name), samples(sum(batches)), None)
    assert_close(torch.stack([own for own, _ in ranks]).mean(), loss, rtol=0.03, atol=0)
    for actual, expected in zip(ranks[1][1], shared, strict=True):
        assert (actual - expected).norm() <= 0.05 * expected.norm()


class Reads(TorchFunctionMode):
    """Counts how often the host reads integers, such as sizes, from a tensor."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "item", "__int__", "__index__", "numpy"):
            self.count += not args[0].is_floating_point()
        return function(*args, **kwargs or {})


def count_host_reads(backend):
    counts = {}
    for name in LOSSES:
        model, batch = Model(name), samples(3)
        with forced(backend), Reads() as reads:
            step(model, batch, dist.group.WORLD)
        counts[name] = reads.count
    return counts


@only(2)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_host_reads_sizes_once_where_rows_are_gathered_and_otherwise_never(backend, world):
    gathering = {name for name in LOSSES if not name.startswith(("dino", "ibot", "info_nce-negatives"))}
    assert world.run(count_host_reads, backend)[0] == {name: int(name in gathering) for name in LOSSES}


def disagreement(what):
    rows = torch.ones(2, 4, requires_grad=True)
    if dist.get_rank() == 1:
        rows = {"width": rows[:, :2], "dtype": rows.double(), "gradient": torch.ones(0, 4)}[what]
    with pytest.raises(ValueError, match="must agree on the width, the dtype and requires_grad"):
        tilefuse.nt_xent(rows, rows, group=dist.group.WORLD)


@only(2)
@pytest.mark.parametrize("what", ["width", "dtype", "gradient"])
def test_ranks_that_disagree_all_raise(what, world):
    world.run(disagreement, what)


def compiled_steps(name, splits):
    torch.compiler.reset()
    model = Model(name)
    model.compile(fullgraph=True, backend="aot_eager")
    replica, steps = DistributedDataParallel(model), []
    for index, batches in enumerate(splits):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            steps.append(step(replica, samples(sum(batches))[own_rows(batches)], dist.group.WORLD))
    return steps


@only(2)
@pytest.mark.parametrize("name", ["koleo", "siglip_loss", "supcon"])
def test_compiled_ranks_make_matching_collectives_though_their_graphs_differ(name, world):
    splits = [(3, 0)] * 2
    assert_whole_batch(name, splits, world.run(compiled_steps, name, splits))
