import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.tints import tints, write_folder
from tilefuse.evaluation import evaluate, finetune, linear

PROTOCOLS = ("knn", "linear", "finetune")


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr(linear, "PENALTIES", (1.0, 0.1, 0.01))
    monkeypatch.setattr(finetune, "MIN_STEPS", 12)


def pairs(images, labels):
    return list(zip(torch.tensor(images).permute(0, 3, 1, 2), labels.tolist(), strict=True))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_test_labels_affect_the_score_but_not_the_hyperparameters(protocol, encoder, data):
    before, random = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    honest = evaluate(encoder, data(), protocol, device="cpu")
    assert honest["top5"] >= honest["top1"] > 50
    assert honest["sizes"]["labelled"] == 120
    assert honest["sizes"]["scored"] == 60
    wrong = evaluate(encoder, data(y_test=(tints(10, seed=1)[1] + 1) % 6), protocol, device="cpu")
    assert wrong["top1"] < 25
    assert wrong["settings"] == honest["settings"]
    assert wrong["untrained"]["settings"] == honest["untrained"]["settings"]
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert encoder.training
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_both_encoders_are_treated_alike_down_to_one_label_a_class(protocol, encoder, data):
    del encoder[1]  # the baseline's BatchNorm alone is calibrated
    result = evaluate(encoder, data(), protocol, fraction=[0.35, 0.01, 0.1], untrained=encoder, device="cpu")
    sizes = [(point["sizes"]["labelled"], point["sizes"]["validation"]) for point in result["curve"]]
    assert sizes == ([(6, 0), (12, 3), (42, 9)] if protocol == "finetune" else [(6, 0), (12, 12), (42, 42)])
    for point in result["curve"]:
        assert point["untrained"] == {key: point[key] for key in ("top1", "top5", "settings")}
    assert "one label a class (at 1%)" in result["notes"][0]
    alone = evaluate(encoder, data(), protocol, fraction=0.1, untrained=False, device="cpu")
    assert alone["curve"] == [result["curve"][1] | {"untrained": None}]


def test_the_baselines_batch_norms_are_calibrated(encoder, data):
    encoder[1].running_mean.fill_(100)  # no unit fires
    result = evaluate(encoder, data(), untrained=encoder)
    assert result["top1"] == pytest.approx(100 / 6)
    assert result["untrained"]["top1"] > 60


def test_finetuning_trains_even_frozen_weights(encoder, data):
    class Dead(nn.Module):
        """Its features are all alike until `gain` moves."""

        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(3), requires_grad=False)

        def forward(self, images):
            colors = images.mean((2, 3))
            return colors * self.gain + 1e-3 * colors[:, :1]

    options = {"image_size": 8, "untrained": False}
    assert evaluate(Dead(), data(), "linear", **options)["top1"] < 50
    assert evaluate(Dead(), data(), "finetune", epochs=30, **options)["top1"] > 70


def test_finetuning_learns_in_training_mode_and_scores_in_evaluation_mode(encoder, data):
    calls = []
    encoder[1].register_forward_hook(lambda norm, *_: calls.append((torch.is_grad_enabled(), norm.training)))
    evaluate(encoder.eval(), data(), "finetune", epochs=1, untrained=False)
    assert {training for learning, training in calls if learning} == {True}
    assert calls[-1] == (False, False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_finetuning_works_where_the_caller_has_turned_gradients_off(mode, encoder, data):
    expected = evaluate(encoder, data(), "finetune", epochs=1, untrained=False, device="cpu")
    with mode():
        assert evaluate(encoder, data(), "finetune", epochs=1, untrained=False, device="cpu") == expected


def test_a_tuple_of_images_and_labels_suggests_tensor_dataset(encoder):
    with pytest.raises(ValueError, match=r"TensorDataset\(images, labels\)"):
        evaluate(encoder, tints(3, seed=0))


def test_validation_reads_no_test_image(encoder, tmp_path):
    write_folder(tmp_path / "train", *tints(10, seed=0))
    (tmp_path / "test/a").mkdir(parents=True)
    (tmp_path / "test/a/0.png").write_bytes(b"no picture")
    result = evaluate(encoder, tmp_path, validation=True)
    assert (result["scored_on"], result["unreadable"]) == ("validation", [])
    assert result["sizes"] == {"train": 48, "labelled": 48, "validation": 48, "scored": 12}
    with pytest.raises(ValueError, match="can be read"):
        evaluate(encoder, tmp_path)
    assert evaluate(encoder, tmp_path / "train", test=tmp_path / "test", validation=True) == result


def test_a_held_out_split_is_the_same_for_all_seeds_and_hidden_from_validation(encoder):
    seen = []

    class Spy(nn.Flatten):
        def forward(self, images):
            seen.append({round(255 * (x * 0.229 + 0.485)) for x in images[:, 0, 0, 0].tolist()})
            return super().forward(images)

    numbered = pairs(
        np.arange(50, dtype=np.uint8)[:, None, None, None].repeat(8, 1).repeat(8, 2), np.arange(50) % 2
    )

    def train_and_scored(**options):
        result = evaluate(Spy(), numbered, image_size=8, untrained=False, **options)
        assert "Pretraining may have seen" in result["notes"][0]
        assert result["top5"] is None
        return seen[-2:]

    train, test = train_and_scored(seed=0)
    assert (len(train), len(test), len(train | test)) == (40, 10, 50)
    assert train_and_scored(seed=1) == [train, test]
    rest, val = train_and_scored(seed=2, validation=True)
    assert (len(rest), len(val), rest | val) == (32, 8, train)


def test_files_datasets_and_arrays_score_alike_despite_a_broken_file(encoder, data, tmp_path):
    options = {"protocol": "linear", "fraction": [0.05, 0.5]}
    clean = evaluate(encoder, data(), **options)
    train, test = tints(20, seed=0), tints(10, seed=1)
    assert evaluate(encoder, pairs(*train), test=pairs(*test), **options) == clean
    write_folder(tmp_path / "files/train", *train)
    write_folder(tmp_path / "files/test", *test)
    for part in ("train", "test"):
        (tmp_path / "files" / part / "b/000.jpg").write_bytes(b"")
    result = evaluate(encoder, tmp_path / "files", **options)
    assert result["curve"] == clean["curve"]
    assert [(x["part"], x["name"][-7:]) for x in result["unreadable"]] == [
        ("training", "000.jpg"),
        ("test", "000.jpg"),
    ]


def test_a_separate_test_folder_is_matched_by_class_name(encoder, tmp_path):
    write_folder(tmp_path / "one", *tints(4, seed=0, noise=0))
    images, labels = tints(2, seed=1, noise=0)
    write_folder(tmp_path / "other", images[labels > 3], labels[labels > 3])
    assert evaluate(encoder, tmp_path / "one", test=tmp_path / "other")["top1"] == 100


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({"y_train": None, "y_test": None}, {}, "training images have no labels"),
        ({"y_test": None}, {}, "test images have no labels"),
        ({"y_train": np.zeros(120, int)}, {}, "two classes or more"),
        ({"y_test": np.full(60, 9)}, {}, "no training image is of the test class '?9"),
        ({"y_train": np.arange(120), "x_test": None, "y_test": None}, {}, "no image can be held out"),
        ({}, {"protocol": "svm"}, "finetune"),
        ({}, {"fraction": 10}, "0.1 for 10%; got 10"),
        ({}, {"fraction": float("nan")}, "got nan"),
        ({}, {"epochs": 3}, "only finetune takes epochs"),
        ({}, {"device": "tpu"}, "device"),
        ({}, {"image_size": 2}, "cannot take RGB images of 2 pixels"),
        ({}, {"curve": "nowhere/curve.png"}, "cannot write"),
    ],
)
def test_bad_input_is_reported(arrays, options, cause, encoder, data):
    with pytest.raises(ValueError, match=cause):
        evaluate(encoder, data(**arrays), **options)


def test_a_bad_encoder_is_reported(encoder, data):
    with pytest.raises(ValueError, match="pass image_size"):
        evaluate(nn.Flatten(), data())
    with pytest.raises(ValueError, match=r"features \(B, D\)"):
        evaluate(encoder[:1], data(), image_size=8)
    encoder[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        evaluate(encoder, data(), "finetune")


def test_each_neighbour_is_drawn_beside_its_query_and_marked_by_its_class(encoder, monkeypatch, tmp_path):
    from tilefuse.pictures import neighbours

    drawn, draw = [], neighbours.neighbours_figure
    monkeypatch.setattr(neighbours, "neighbours_figure", lambda *given: drawn.extend(given) or draw(*given))
    names = ["$red_$", "green [bold]"]
    write_folder(tmp_path / "files", *tints(5, seed=0, classes=2, noise=0), names=names)
    evaluate(encoder, tmp_path / "files", neighbours=tmp_path / "neighbours.png")
    queries, shown, found = drawn
    colors = queries.mean((2, 3)).argmax(1)
    assert shown == [names[color] for color in colors]
    assert list(found) == ["trained", "untrained"]
    for images, same in found.values():
        assert same.tolist() == [[True] * 4 + [False] * 2] * 2
        assert torch.equal(images.mean((3, 4)).argmax(2) == colors[:, None], same)
    assert (tmp_path / "neighbours.png").read_bytes().startswith(b"\x89PNG")
