import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import tilefuse
from tests.integrations.models import NAMES, batch_for, gradients, model_named
from tests.support.calls import Launches
from tests.support.process import output_of
from tilefuse.integrations.transformers import patch

each_model = pytest.mark.parametrize("name", NAMES)
OPS = {
    "ViTMAEForPreTraining": {"embed_visible", "scatter_tokens", "masked_mse"},
    "CLIPModel": {"symmetric_info_nce"},
    "SiglipModel": {"siglip_loss"},
}


def step(model, inputs):
    torch.manual_seed(1)
    outputs = model(**inputs)
    outputs.loss.backward()
    return outputs


@each_model
def test_the_same_outputs_and_gradients_from_our_ops(name):
    ours, theirs, inputs = patch(model_named(name)), model_named(name), batch_for(name, 6)
    with Launches() as launches:
        actual = step(ours, inputs)
    assert {x.name().removeprefix("tilefuse::") for x, _ in launches.seen} >= OPS[name]
    expected = step(theirs, inputs)
    assert expected.keys() - actual.keys() == (
        set() if "MAE" in name else {"logits_per_image", "logits_per_text"}
    )
    assert_close(dict(actual), {key: expected[key] for key in actual})
    assert_close(gradients(ours), gradients(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "size", "arguments"),
    [
        ({"norm_pix_loss": True, "mask_ratio": 0.4}, 8, {"noise": torch.arange(48.0).sin().view(3, 16)}),
        ({"mask_ratio": 0.99}, 8, {"output_hidden_states": True}),
        ({}, 12, {"interpolate_pos_encoding": True}),
    ],
)
def test_the_maes_options(options, size, arguments):
    ours, theirs = patch(model_named(NAMES[0], **options)), model_named(NAMES[0], **options)
    inputs = {"pixel_values": torch.randn(3, 3, size, size), **arguments}
    assert_close(dict(step(ours, inputs)), dict(step(theirs, inputs)))
    for actual, expected in zip(gradients(ours).values(), gradients(theirs).values(), strict=True):
        if expected is not None:  # a LayerNorm of a mask token near 0 makes some very large
            assert (actual - expected).norm() <= 1e-4 * expected.norm() + 1e-6
    with pytest.raises(ValueError, match="doesn't match model"):
        ours(torch.randn(1, 3, 4, 4))


@each_model
def test_autocast(name):
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (
            step(x, batch_for(name, 6)).loss for x in (patch(model_named(name)), model_named(name))
        )
    assert_close(ours, theirs.float(), rtol=0.02, atol=0)


@pytest.mark.parametrize("name", NAMES[1:])
def test_evaluation_and_calls_without_a_loss_keep_the_logits(name):
    ours, theirs, inputs = patch(model_named(name)), model_named(name), batch_for(name, 4)
    with torch.no_grad():
        assert_close(ours(**inputs, return_dict=False), theirs(**inputs, return_dict=False))
    assert_close(ours(**inputs, return_dict=False)[0], theirs(**inputs).loss)
    inputs["return_loss"] = False
    assert_close(ours(**inputs).logits_per_image, theirs(**inputs).logits_per_image)


@each_model
def test_it_trains_and_saves_as_before_under_trainer(name, tmp_path):
    rows = batch_for(name, 16)
    flags = {key: rows.pop(key) for key in rows.keys() & {"return_loss"}}
    data = [{key: x[index] for key, x in rows.items()} | {"unused": "text"} for index in range(16)]

    def train(model, folder):
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=4,
            optim="sgd",
            learning_rate=0.05,
            logging_steps=1,
            report_to="none",
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            model, arguments, lambda x: torch.utils.data.default_collate(x) | flags, data
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:4]]

    ours, theirs = patch(model_named(name)), model_named(name)
    assert train(ours, tmp_path / "ours") == pytest.approx(train(theirs, tmp_path / "theirs"), rel=1e-5)
    assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    for side, model in {"a": ours, "b": theirs}.items():
        model.save_pretrained(tmp_path / side)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


@each_model
def test_a_copy_is_patched_and_has_its_own_weights(name):
    model = patch(patch(model_named(name)))
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        step(duplicate, batch_for(name, 3))
        assert type(duplicate) is type(model) is not getattr(transformers, name)
        assert not any(x is not None for x in gradients(model).values())


def test_other_models_are_refused_by_name():
    model = model_named("CLIPModel")
    with pytest.raises(
        TypeError, match=r"ViTMAEForPreTraining, CLIPModel, SiglipModel; got .*\.CLIPTextModel"
    ):
        patch(model.text_model)
    with pytest.raises(TypeError, match=r"got .*\.ViTMAEDecoder"):
        patch(model_named(NAMES[0]).decoder)
    model.forward = model.forward
    with pytest.raises(ValueError, match="patch it before wrapping it"):
        patch(model)


def test_the_library_is_imported_on_first_use():
    assert tilefuse.integrations.transformers.patch is patch
    assert not hasattr(tilefuse.integrations, "timm")
    assert output_of("import sys, tilefuse.integrations; print('transformers' in sys.modules)").split() == [
        "False"
    ]
