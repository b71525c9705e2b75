"""The modules and the integrations beside the libraries that they replace, on two ranks."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tilefuse
from tests.distributed.ranks import assert_near, only

pytestmark = only(2)


def own_steps(module, loss_of):
    """Three steps of SGD under DDP: each loss, and the last weights."""
    replica, optimizer, losses = (
        DistributedDataParallel(module),
        torch.optim.SGD(module.parameters(), 0.01),
        [],
    )
    for step in range(3):
        torch.manual_seed(10 * step + dist.get_rank())
        optimizer.zero_grad()
        losses.append(loss_of(replica))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach(), module.state_dict()


def on_embeddings(criterion, columns):
    torch.manual_seed(0)
    return own_steps(torch.nn.Linear(5, 12), lambda encoder: criterion(*encoder(torch.randn(columns, 4, 5))))


def both_modules(package, name, options, extras):
    options = options | {"rank": dist.get_rank()} if "world_size" in options else options
    criteria = [getattr(x, name)(**options) for x in (tilefuse.nn, importlib.import_module(package))]
    return [on_embeddings(lambda a, b, x=x: x(a, b, *extras), 2) for x in criteria]


@pytest.mark.parametrize(
    ("package", "name", "options", "extras"),
    [
        ("lightly.loss", "VICRegLoss", {"gather_distributed": True}, ()),
        ("lightly.loss", "BarlowTwinsLoss", {"gather_distributed": True}, ()),
        ("open_clip.loss", "SigLipLoss", {"world_size": 2}, (2.0, -1.0)),
    ],
)
def test_modules(package, name, options, extras, world):
    for ours, theirs in world.run(both_modules, package, name, options, extras):
        assert_near(ours, theirs)


def both_ranking_losses(options, columns):
    from sentence_transformers.sentence_transformer import losses

    results = []
    for module in (tilefuse.integrations.sentence_transformers, losses):
        plain = module.MultipleNegativesRankingLoss(None, gather_across_devices=True, **options)
        cached = module.CachedMultipleNegativesRankingLoss(
            [torch.nn.Identity()], gather_across_devices=True, **options
        )
        results.append(
            on_embeddings(lambda *x, loss=plain: loss.compute_loss_from_embeddings(x, None), columns)
        )
        results.append(
            on_embeddings(lambda *x, loss=cached: loss.calculate_loss([y.split(3) for y in x]), columns)
        )
    return results[:2], results[2:]


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize("mode", [None, "joint", "per_direction"])
def test_sentence_transformers(mode, columns, world):
    options = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": mode} if mode else {}
    for ours, theirs in world.run(both_ranking_losses, options, columns):
        assert_near(ours, theirs)


def both_models(name):
    from tests.integrations.models import batch_for, model_named

    models = tilefuse.integrations.transformers.patch(model_named(name)), model_named(name)
    return [
        own_steps(x, lambda model: model(**batch_for(name, 4, torch.initial_seed())).loss) for x in models
    ]


@pytest.mark.parametrize("name", ["ViTMAEForPreTraining", "CLIPModel", "SiglipModel"])
def test_transformers(name, world):
    for ours, theirs in world.run(both_models, name):
        assert_near(ours, theirs)
