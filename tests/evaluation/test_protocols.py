import copy
import math

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from torch import nn

from tilefuse.encoders.inference import Preprocessing
from tilefuse.evaluation import finetune
from tilefuse.evaluation.finetune import Classifier, Finetune
from tilefuse.evaluation.knn import Knn
from tilefuse.evaluation.linear import Linear, Probe
from tilefuse.evaluation.protocol import Problem
from tilefuse.evaluation.splits import folds


class PrecomputedFeatures(Problem):
    """A problem whose "images" are already features."""

    def features(self, encoder):
        return self.labelled, self.queries


def classifier(protocol, bank, labels, queries):
    return protocol(
        None,
        PrecomputedFeatures(bank, labels, int(labels.max()) + 1, queries, None, torch.device("cpu"), 0, None),
    )


def blobs(count, width, spread, classes=7):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % classes
    centres = torch.randn(classes, width, generator=generator)
    return centres[labels] + spread * torch.randn(count, width, generator=generator), labels


@pytest.mark.parametrize(("k", "temperature"), [(1, 0.07), (20, 0.07), (50, 0.2), (200, 0.003)])
def test_knn_matches_scikit_learn(k, temperature):
    rows, labels = blobs(400, 8, spread=1.5)
    knn = classifier(Knn, rows[:300], labels[:300], rows[300:])
    found = knn.predict(torch.arange(300), {"k": k, "temperature": temperature})
    peer = KNeighborsClassifier(
        k, metric="cosine", weights=lambda distance: math.e ** (-distance / temperature)
    )
    assert (
        found[:, 0].tolist()
        == peer.fit(rows[:300].double(), labels[:300]).predict(rows[300:].double()).tolist()
    )


def test_classes_with_no_vote_are_ranked_by_their_nearest_image():
    angles = torch.tensor([0.6, 0.1, 0.5, 0.2, 0.4, 0.3])
    knn = classifier(
        Knn, torch.stack([angles.cos(), angles.sin()], 1), torch.arange(6), torch.tensor([[1.0, 0]])
    )
    assert knn.predict(torch.arange(6), Knn.default).tolist() == [[1, 3, 5, 4, 2]]


def test_noisy_labels_select_a_larger_k_than_a_fine_pattern():
    def chosen(rows, labels):
        return classifier(Knn, rows, labels, rows).tune(folds(labels, 0, Knn.min_validation_size))

    angles = torch.linspace(0, 6, 600)
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    flipped = torch.rand(600, generator=torch.Generator().manual_seed(0)) < 0.3
    assert chosen(circle, ((angles > 3) ^ flipped).long())["k"] >= 20
    assert chosen(circle, torch.arange(600) // 6 % 2)["k"] <= 5


@pytest.mark.parametrize(("count", "penalty"), [(300, 1.0), (300, 1e-3), (14, 0.1)])
def test_the_probe_reaches_scikit_learns_optimum(count, penalty):
    rows, labels = blobs(count + 50, 24, spread=2.5)
    rows = (rows + rows[:, :1]) * torch.linspace(1, 3, 24) + 100  # correlated, scaled and far from zero
    scaler = StandardScaler().fit(rows[:count].double())
    peer = LogisticRegression(C=1 / (penalty * count), tol=1e-9, max_iter=5000)
    peer.fit(scaler.transform(rows[:count].double()), labels[:count])
    expected = peer.predict_proba(scaler.transform(rows[count:].double()))
    probe = Probe(rows[:count].clone(), labels[:count], 7).fit(10.0).fit(penalty)
    torch.testing.assert_close(
        probe(rows[count:]).softmax(1).double(), torch.tensor(expected), atol=0.01, rtol=0
    )


def test_the_probe_survives_constant_features():
    rows, labels = blobs(70, 8, spread=0.1)
    rows[:, 0] = 5
    assert torch.equal(Probe(rows.clone(), labels, 7).fit(0.01)(rows).argmax(1), labels)
    assert Probe(torch.ones(70, 8), labels, 7).fit(0.01)(rows).isfinite().all()


def test_a_weak_penalty_is_chosen_if_a_low_variance_direction_separates_the_classes():
    shared = 30 * torch.randn(400, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(400) % 2
    rows = torch.stack([shared + labels, shared], 1)
    linear = classifier(Linear, rows, labels, rows)
    hyperparameters = linear.tune(folds(labels, 0, Linear.min_validation_size))
    assert hyperparameters["penalty"] <= 1e-3
    assert torch.equal(linear.predict(torch.arange(400), hyperparameters)[:, 0], labels)


def test_sizes_past_the_limits_are_refused():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    Linear.check_size(1_281_167, 2048, 1000, gpu)
    Linear.check_size(128_117, 2048, 1000, cpu)
    with pytest.raises(ValueError, match="--device cuda"):
        Linear.check_size(1_281_167, 2048, 1000, cpu)
    with pytest.raises(ValueError, match="up to 8192 features"):
        Linear.check_size(100, 8193, 2, gpu)
    with pytest.raises(ValueError, match="16 GiB"):
        Knn.check_size(14_000_000, 2048, 2, gpu)


@pytest.mark.parametrize(
    ("best", "diverges_from"), [(1e-5, 1), (1e-4, 1), (1e-3, 1), (1e-2, 1), (3e-2, 1), (3e-5, 3e-4)]
)
def test_the_learning_rate_search_finds_the_best_rate(best, diverges_from):
    class Hill(Finetune):
        def _trial_score(self, split, rate):
            return (-1, -math.inf) if rate >= diverges_from else (0, -abs(math.log(rate / best)))

    assert Hill(None, None).tune([None]) == {"learning_rate": best}


def test_bfloat16_finetuning_gets_the_gradient_of_a_strided_convolution_on_one_pixel(monkeypatch):
    monkeypatch.setattr(finetune, "has_fast_bfloat16", lambda device: True)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 64, 1), nn.Conv2d(64, 128, 3, 2, 1, bias=False), nn.Flatten()
    encoder = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    # Integers, so that the gradient is exact in bfloat16 in any summation order.
    encoder[0].weight.data.copy_(torch.randint(-1, 2, (64, 3, 1, 1)))
    nn.init.zeros_(encoder[0].bias)
    images, exact = torch.randint(-1, 2, (128, 3, 1, 1)).float(), copy.deepcopy(encoder)
    exact(images).sum().backward()
    method = Classifier(
        encoder, Problem(None, None, 2, None, Preprocessing.from_encoder(encoder, 1), images.device, 0, None)
    )
    method.norm = method.head = nn.Identity()
    for _ in range(5):
        method.zero_grad()
        for count in (2**14, 2**16, 2**18, encoder[1].weight.numel()):
            torch.full((count,), torch.nan)  # leaves NaN in memory that the gradient may reuse
        method(images).sum().backward()
        assert torch.equal(encoder[1].weight.grad, exact[1].weight.grad)
