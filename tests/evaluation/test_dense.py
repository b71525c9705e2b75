import copy
import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support.shapes import HEIGHT, WIDTH, write_coco, write_voc
from tilefuse.data.annotations import VOID, AnnotatedImage, Box
from tilefuse.data.layouts import open_annotated_dataset
from tilefuse.encoders import create_encoder
from tilefuse.evaluation import evaluate
from tilefuse.evaluation.blocks import find_blocks
from tilefuse.evaluation.dense import fitting, segmentation
from tilefuse.evaluation.dense.detection import mean_average_precision, to_runs
from tilefuse.evaluation.dense.letterbox import Letterbox
from tilefuse.evaluation.dense.multilabel import multilabel_map
from tilefuse.evaluation.dense.pyramid import Pyramid
from tilefuse.evaluation.dense.upsampling import upsampled_argmax

TASKS = ("segmentation", "detection", "instances", "multilabel")
SHORT = {"epochs": 1, "untrained": False, "device": "cpu"}


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return create_encoder("resnet_32px", 32, stem_width=4, channels=(8, 16, 32, 32))


@pytest.fixture
def voc(tmp_path):
    return write_voc(tmp_path / "voc")


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr(fitting, "search_learning_rate", lambda score: 1e-2)
    monkeypatch.setattr(fitting, "BATCH_SIZE", 4)


def test_miou_pools_all_pixels_and_leaves_out_void_and_absent_classes():
    def pair(truth, predicted):
        sample = AnnotatedImage(Path(), (1, 4), frozenset(), mask=lambda: np.array([truth], np.int32))
        return sample, torch.tensor([predicted])

    pairs = [pair([0, 0, 1, VOID], [0, 1, 1, 1]), pair([1, 1, 1, 3], [1, 1, 2, 0])]
    score = segmentation.mean_iou(pairs, list("abcd"))
    assert score["per_class"] == pytest.approx({"a": 100 / 3, "b": 60, "d": 0})
    assert score["miou"] == pytest.approx((100 / 3 + 60) / 3)


def test_upsampled_argmax_equals_interpolate_then_argmax():
    logits = torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(logits[None], (9, 11), mode="bilinear")[0].argmax(0)
    assert torch.equal(upsampled_argmax(logits, (9, 11)), expected)


@pytest.mark.parametrize(
    ("other", "top_box", "expected"),
    [
        ({"difficult": True}, [50, 50, 90, 90], 100),
        ({"difficult": True}, [50, 50, 60, 60], 50),  # inside the difficult box, at a low IoU
        ({"crowd": True}, [50, 50, 60, 60], 100),
        ({"crowd": True}, [20, 20, 30, 30], 50),
        ({}, [50, 50, 90, 90], 100),
        ({}, [20, 20, 30, 30], 50 * 51 / 101),  # half of the objects, at half precision
    ],
)
def test_difficult_objects_and_crowds_are_ignored(other, top_box, expected):
    sample = AnnotatedImage(
        Path(), (99, 99), frozenset(), (Box("b", (0, 0, 10, 10)), Box("b", (50, 50, 90, 90), **other))
    )
    found = torch.tensor([[*top_box, 2, 0.9], [0, 0, 10, 10, 2, 0.8]])
    score = mean_average_precision([(sample, found)], ["a", "b"])
    assert (score["map"], score["map50"]) == pytest.approx((expected, expected))
    assert list(score["per_class"]) == ["b"]


def test_map_averages_over_iou_thresholds_and_counts_boxes_in_empty_images():
    sample = AnnotatedImage(Path(), (99, 99), frozenset(), (Box("a", (0, 0, 10, 10)),))
    loose, empty = torch.tensor([[0, 0, 10, 7.2, 1, 0.5]]), dataclasses.replace(sample, boxes=())
    score = mean_average_precision([(sample, loose), (empty, loose + torch.eye(6)[5] / 4)], ["a"])
    assert (score["map"], score["map50"]) == pytest.approx((25, 50))
    assert mean_average_precision([(sample, torch.empty(0, 6))], ["a"])["map"] == 0


def test_pixels_masks_and_boxes_move_together(voc):
    masked, boxed = (open_annotated_dataset(voc, masks=masks).train[0] for masks in (True, False))
    letterbox, generator = Letterbox((64, 96), 80, (0, 0, 0), (1, 1, 1)), np.random.default_rng(0)
    placements = [letterbox.random_placement(masked, generator) for _ in range(12)]
    assert {(x.flip, x.top < 0) for x in placements} == {(a, b) for a in (True, False) for b in (True, False)}
    for placement in placements:
        pixels, mask = letterbox.pixels(masked, placement), letterbox.mask(masked, placement)
        (corners,), visible = letterbox.boxes(torch.tensor([boxed.boxes[0].corners]), boxed, placement)
        rows, columns = (mask == 1).nonzero().T
        extent = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert visible.all()
        assert (corners - extent).abs().max() <= 0.501
        assert torch.equal(mask == VOID, (pixels == 0).all(0))
        assert (pixels[1] - pixels[0])[mask == 1].mean() > 0.6


@pytest.mark.parametrize(("patch", "strides"), [(4, [4, 8, 16]), (14, [8, 16, 32])])
def test_a_fixed_size_vit_gives_a_pyramid_at_another_size(patch, strides):
    vit = timm.create_model("test_vit", img_size=28, patch_size=patch, depth=1, num_classes=0)
    levels = Pyramid(vit, find_blocks(vit, 28), (32, 96), torch.device("cpu"))(torch.zeros(2, 3, 32, 96))
    assert [x.shape for x in levels.values()] == [(2, 64, 32 // x, 96 // x) for x in strides]


def triple_the_scored_images(voc):
    for path in (voc / "JPEGImages").glob("val*"):
        for file in (path, *voc.glob(f"Segmentation*/{path.stem}.png")):
            Image.open(file).resize((3 * WIDTH, 3 * HEIGHT), Image.Resampling.NEAREST).save(file)
        file = voc / "Annotations" / f"{path.stem}.xml"
        text = re.sub(r"(?<=>)\d+", lambda x: str(3 * int(x[0])), file.read_text())
        file.write_text(re.sub(r"(?<=min>)\d+", lambda x: str(int(x[0]) - 2), text))
    return voc


# The detector trains to a plateau. Earlier, or at a rate of 1e-2, the score depends on the CPU's rounding.
@pytest.mark.parametrize(
    ("task", "key", "epochs", "rate"),
    [("segmentation", "miou", 15, 1e-2), ("instances", "map50", 40, 2e-3), ("multilabel", "map", 10, 1e-2)],
)
def test_it_learns_and_predicts_at_the_images_own_size(
    task, key, epochs, rate, encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitting, "search_learning_rate", lambda score: rate)
    monkeypatch.setattr(fitting, "BATCH_SIZE", 4)
    # With fewer scored images, a single miss would fail the test.
    data = triple_the_scored_images(write_voc(tmp_path / "voc", 16, 13))
    result = evaluate(encoder, data, task, **SHORT | {"epochs": epochs})
    assert result[key] > (90 if task == "multilabel" else 65)
    assert result.get("box_map", 100) > 30
    assert result["settings"]["steps"] == 4 * epochs


def test_both_layouts_and_both_encoders_score_alike(encoder, voc, tmp_path, no_search):
    before, random = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    result = evaluate(encoder, voc, "segmentation", **SHORT | {"untrained": encoder, "epochs": 3})
    other = evaluate(encoder, write_coco(tmp_path / "coco"), "segmentation", **SHORT | {"epochs": 3})
    assert (result["layout"], other["layout"]) == ("voc", "coco")
    assert result["per_class"] == result["untrained"]["per_class"] == other["per_class"]
    assert all(0 < x < 100 for x in result["per_class"].values())
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_the_rate_is_chosen_within_the_fraction_and_only_the_trained_encoder_is_frozen(
    encoder, tmp_path, monkeypatch
):
    seen, train, predict = [], fitting.DenseTrainer.train, fitting.DenseTrainer.predict

    def spy(self, samples, rate, steps):
        task = train(self, samples, rate, steps)
        state = task.pyramid.encoder.state_dict()
        moved = {x.split(".")[0] for x, old in encoder.state_dict().items() if not old.equal(state[x])}
        seen.append([moved, {x.image.stem for x in samples}])
        return task

    monkeypatch.setattr(fitting, "search_learning_rate", lambda score: score(1e-2) and 1e-2)
    monkeypatch.setattr(fitting.DenseTrainer, "train", spy)
    monkeypatch.setattr(
        fitting.DenseTrainer,
        "predict",
        lambda *x: seen[-1].append({y.image.stem for y in x[2]}) or predict(*x),
    )
    options = SHORT | {"untrained": encoder, "freeze": 2, "fraction": 0.5}
    result = evaluate(encoder, write_voc(tmp_path / "voc", 20, 2), "segmentation", **options)
    (_, trial, val), (ours, labelled, scored), _, (scratch, same, _) = seen
    assert result["sizes"] == {"train": 20, "labelled": 10, "validation": 2, "scored": 2}
    assert (len(trial), trial | val, same, scored) == (8, labelled, labelled, {"val0", "val1"})
    assert (ours, scratch) == ({"layer3"}, {"conv1", "bn1", "layer2", "layer3"})


def test_validation_reads_no_test_file_and_one_image_is_enough(encoder, voc, no_search):
    (voc / "SegmentationClass/val0.png").write_text("damaged")
    result = evaluate(encoder, voc, "segmentation", validation=True, fraction=0.01, **SHORT)
    assert result["sizes"] == {"train": 5, "labelled": 1, "validation": 0, "scored": 1}
    assert "flatters the scores" in result["notes"][0]
    assert "the rate is the default" in result["notes"][-1]


@pytest.mark.parametrize("task", TASKS)
def test_divergence_raises_an_error(task, encoder, voc, monkeypatch):
    monkeypatch.setattr(fitting, "search_learning_rate", lambda score: 1e30)
    with pytest.raises(ValueError, match="diverged at the learning rate"):
        evaluate(encoder, voc, task, **SHORT)


def test_bad_input_is_refused_before_any_training(encoder, voc, monkeypatch):
    monkeypatch.delattr(fitting.DenseTrainer, "train")

    def refused(cause, data=voc, model=encoder, **options):
        with pytest.raises(ValueError, match=cause):
            evaluate(model, data, "segmentation", **options)

    refused("neither Pascal VOC's layout", voc / "JPEGImages")
    refused("reads a folder", [])
    refused("only the classifiers take test", test=voc)
    refused("up to 2048", image_size=5000)
    refused("would overwrite a file of the data", predictions=voc / "SegmentationClass/val0.png")
    mixer = timm.models.MlpMixer(0, img_size=16, patch_size=8, num_blocks=1, embed_dim=8)
    mixer.pretrained_cfg = {"input_size": (3, 16, 16)}
    refused("cannot take images of 32×32 pixels", model=mixer)
    (voc / "JPEGImages/val1.jpg").write_bytes((voc / "JPEGImages/val1.jpg").read_bytes()[:-100])
    refused(r"cannot read .*val1.jpg: image file is truncated")
    for path in (voc / "SegmentationClass").iterdir():
        Image.open(path).point(lambda x: 255 * (x > 0)).save(path)
    refused("255 is void, so save an object's pixels as 1")


def test_multilabel_map_ranks_each_class_and_ignores_difficult_images():
    def pair(score, *boxes):
        return AnnotatedImage(
            Path(), (9, 9), frozenset(x.name for x in boxes if not x.difficult), boxes
        ), torch.tensor([score, 0])

    box = Box("a", (0, 0, 9, 9))
    score = multilabel_map(
        [pair(5, box._replace(difficult=True)), pair(4, box), pair(3), pair(2, box)], ["a", "b"]
    )
    assert score["per_class"] == pytest.approx({"a": 100 * (1 + 2 / 3) / 2})
    assert score["map_voc07"] == pytest.approx(100 * (6 + 5 * 2 / 3) / 11)


def test_vocs_class_lists_give_what_its_boxes_do(voc):
    def read():
        dataset = open_annotated_dataset(voc, masks=False, labels=True)
        return dataset.classes, [(x.image, x.size, x.scored_classes) for x in dataset.train + dataset.test]

    expected = read()
    for name in expected[0]:
        for split in ("train", "val"):
            lines = [
                f"{x.stem} {1 if name in has else -1:2}\n" for x, _, has in expected[1] if split in x.stem
            ]
            (voc / f"ImageSets/Main/{name}_{split}.txt").write_text("".join(lines))
    shutil.rmtree(voc / "Annotations")
    assert read() == expected
    (voc / "ImageSets/Main/red_val.txt").write_text("val0 yes")
    with pytest.raises(ValueError, match=r"red_val\.txt: the line 'val0 yes' does not end in 1, 0 or -1"):
        read()


def test_instances_are_alike_in_both_layouts_and_are_scored_by_their_masks(voc, tmp_path):
    first, second = (
        open_annotated_dataset(x, masks=False, instances=True).train
        for x in (voc, write_coco(tmp_path / "coco"))
    )
    assert [(x.boxes, x.instances().tolist()) for x in first] == [
        (x.boxes, x.instances().tolist()) for x in second
    ]
    (box,), (mask,) = first[0].boxes, first[0].instances()
    rows = torch.tensor([[*box.corners, 1, 0.9]])
    for predicted, expected in ((mask, 100), (mask & (np.arange(WIDTH) % 3 == 0), 0)):
        score = mean_average_precision([(first[0], (rows, [to_runs(predicted)]))], ["green"], masks=True)
        assert score["map"] == pytest.approx(expected)


def test_instances_are_drawn(encoder, voc, no_search, tmp_path):
    evaluate(encoder, voc, "instances", predictions=tmp_path / "masks.png", **SHORT)
    assert Image.open(tmp_path / "masks.png").width > 500
