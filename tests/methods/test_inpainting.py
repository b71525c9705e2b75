import pytest
import torch
import torch.nn.functional as F

from tests.methods import small
from tilefuse.methods import settings_for
from tilefuse.methods.discriminator import Discriminator
from tilefuse.pictures.reconstruction import unpatchify


def views(method):
    return method.views(small.batch(), torch.Generator().manual_seed(0))


@pytest.mark.parametrize("pattern", ["center", "block", "random"])
def test_nothing_in_the_hole_reaches_the_prediction(pattern):
    method = small.build("inpainting", mask_pattern=pattern)
    images, mask = views(method)
    assert mask.sum(1).tolist() == [4] * 8
    with_nans = images.masked_fill(method.holes(mask), torch.nan)
    assert torch.equal(method.predict(with_nans, mask), method.predict(images, mask))


def test_the_central_hole_is_the_middle_quarter():
    method = small.build("inpainting", mask_pattern="center")
    assert torch.equal(method.holes(views(method)[1])[0, 0], F.pad(torch.ones(8, 8), [4] * 4).bool())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("l2", "adversarial"), [(0.7, 0.3), (0, 1)])
def test_each_loss_trains_only_its_own_network(l2, adversarial, autocast):
    weights = {"reconstruction_weight": l2, "adversarial_weight": adversarial}
    method = small.build("inpainting", discriminator_rate=1, **weights)
    images, mask = views(method)
    with torch.autocast("cpu", enabled=autocast):
        loss = method.backward(method, (images, mask), None)
    with torch.autocast("cpu", enabled=autocast):
        holes, discriminator = method.holes(mask), method.discriminator.layers
        predicted = unpatchify(method.predict(images, mask), 4, 16).float()
        real_logits, fake_logits = (
            discriminator(images * holes).float(),
            discriminator(predicted * holes).float(),
        )
    error = (predicted - images)[holes.expand_as(images)].square().mean()
    generator_loss = l2 * error - adversarial * fake_logits.sigmoid().log().mean()
    discriminator_loss = -real_logits.sigmoid().log().mean() - (1 - fake_logits.sigmoid()).log().mean()

    torch.testing.assert_close(loss, generator_loss.detach())
    generator_parameters = [
        x for name, x in method.named_parameters() if not name.startswith("discriminator")
    ]
    cases = (generator_loss, generator_parameters), (discriminator_loss, list(discriminator.parameters()))
    for value, parameters in cases:
        expected = torch.cat([x.flatten() for x in torch.autograd.grad(value, parameters, retain_graph=True)])
        found = torch.cat([x.grad.flatten() for x in parameters])
        assert (found - expected).norm() < (0.05 if autocast else 1e-4) * expected.norm()


def test_with_no_adversarial_weight_every_parameter_gets_a_gradient():
    method = small.build("inpainting", adversarial_weight=0, reconstruction_weight=2)
    loss = method.backward(method, views(method), None)
    assert method.metrics() == {"squared_error": loss.item() / 2}
    assert all(x.grad is not None for x in method.parameters())


def test_rate_scales_the_discriminators_adam_step():
    updates = []
    for rate in (1, 0.1):
        torch.manual_seed(0)
        discriminator = Discriminator(8, 4, rate)
        before = rate * discriminator.layers[0].weight.detach()
        discriminator.losses(*torch.randn(2, 4, 3, 8, 8))[1].backward()
        torch.optim.Adam(discriminator.parameters(), 0.01, eps=1e-12).step()
        updates.append(rate * discriminator.layers[0].weight.detach() - before)
    torch.testing.assert_close(updates[1], updates[0] / 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reconstruction_weight": 0, "adversarial_weight": 0}, "both 0"),
        ({"adversarial_weight": -1}, "adversarial_weight must be at least 0"),
        ({"patch_size": 5}, "patch_size must divide image_size"),
        ({"mask_pattern": "center", "mask_ratio": 0.99}, "hide some of the 64 patches and keep some"),
        ({"mask_ratio": 0}, "hide some"),
        ({"encoder": "vit_32px"}, "must be a convnet"),
    ],
)
def test_an_invalid_setting_raises(options, message):
    with pytest.raises(ValueError, match=message):
        settings_for("inpainting", **options).build()
