import itertools

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer

from benchmarks.replication import reviews, sst5_bert, sst5_frozen, yelp_ordinal

pytestmark = pytest.mark.usefixtures("unforced")
MOODS = ["awful", "poor", "fair", "good", "superb"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *MOODS]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(words), initializer_range=0.3, **sizes)).save_pretrained(folder)
    return folder


def texts(count):
    """A mood's word, two or three times, gives the label away."""
    return [(row % 5, " ".join([MOODS[row % 5]] * (2 + row % 2))) for row in range(count)]


@pytest.fixture
def sst5(tmp_path):
    """In the test set only, a fifth of the labels are wrong by 4."""
    for split, count in {"train": 80, "dev": 10, "test": 20}.items():
        rows = [(4 if split == "test" and label == 0 else label, text) for label, text in texts(count)]
        (tmp_path / f"{split}.tsv").write_text("".join(f"{label}\t{text}\n" for label, text in rows))
    return tmp_path


def test_frozen_heads_learn_and_are_scored_on_the_test_set(sst5, bert, replicate, capsys):
    options = f"--encoder={bert}", f"--cache={sst5 / 'cache'}", "--seeds=2", "--max-epochs=6"
    results = replicate(sst5_frozen, sst5, *options)
    assert results["rows"] == {"train": 80, "dev": 10, "test": 20}
    assert results["models"]["ChainzRule"]["scores"]["accuracy"]["values"] == [80, 80]
    assert "| logistic regression | `C=0.1` | 80.00 | +0.00 (+0.00 to +0.00) |" in capsys.readouterr().out


def test_the_ordinal_script_reads_yelp(tmp_path, bert, replicate):
    for split, count in {"train": 100, "test": 10}.items():
        lines = (f'"{label + 1}","{text}\\n"\n' for label, text in texts(count))
        (tmp_path / f"{split}.csv").write_text("".join(lines))
    options = f"--encoder={bert}", f"--cache={tmp_path / 'cache'}", "--seeds=1", "--max-epochs=6"
    results = replicate(yelp_ordinal, tmp_path, *options)
    assert (results["data"], results["rows"]) == ("Yelp Full", {"train": 95, "dev": 5, "test": 10})
    for model in results["models"].values():
        assert model["scores"]["quadratic_kappa"]["mean"] > 0.7


def test_the_ordinal_script_says_when_sst5_stands_in(sst5, bert, replicate, capsys):
    replicate(yelp_ordinal, sst5, f"--encoder={bert}", f"--cache={sst5 / 'c'}", "--seeds=1", "--max-epochs=1")
    assert capsys.readouterr().out.startswith("SST-5, in place of Yelp Full")


def test_ordinal_scores_keep_the_distance_over_an_absent_class():
    scores = yelp_ordinal.scores(np.array([0, 4, 4]), np.array([0, 1, 4]))
    # Squared errors: 9 seen, and (1 + 16 + 2 * 16 + 2 * 9) / 3 by chance.
    assert list(scores.values()) == pytest.approx([200 / 3, 1, 1 - 27 / 67])


def test_both_heads_fine_tune_bert(sst5, bert, replicate):
    options = f"--backbone={bert}", "--seeds=1", "--epochs=8", "--batch-size=16", "--learning-rate=2e-3"
    results = replicate(sst5_bert, sst5, *options)
    assert (results["short_run"], results["steps"]) == (False, 40)
    for model in results["models"].values():
        assert (len(model["dev_by_epoch"][0]), max(model["dev_by_epoch"][0])) == (8, 100)
        assert model["accuracy"]["values"] == [80]


def test_the_batch_size_must_suit_batchnorm_and_the_data(sst5, usage_error):
    for size in (1, 81):
        assert "--batch-size must be from 2 to 80" in usage_error(sst5_bert, sst5, f"--batch-size={size}")


def test_a_short_run_says_so(sst5, bert, replicate, capsys):
    results = replicate(sst5_bert, sst5, f"--backbone={bert}", "--seeds=1", "--steps=2", "--test-rows=7")
    assert results["rows"]["test"] == 7
    assert "a short run of 2 steps" in capsys.readouterr().out


def test_the_penalty_reaches_the_backbone(bert):
    torch.manual_seed(0)
    model, gradients = sst5_bert.Classifier(bert, "ChainzRule").eval(), []
    for model.head.strength in (0.0, 100.0):
        loss = model.loss(reviews.Reviews(MOODS, np.arange(5)))
        gradients += torch.autograd.grad(loss, model.backbone.embeddings.word_embeddings.weight)
    assert (gradients[1] - gradients[0]).norm() > gradients[0].norm()


def test_the_best_epoch_on_dev_is_kept(bert):
    model, weights, scores = sst5_bert.Classifier(bert, "linear"), [], iter([30, 50, 40])
    model.accuracy = lambda dev: weights.append(model.head.network.weight.clone()) or next(scores)
    split = reviews.Reviews(MOODS, np.arange(5))
    assert sst5_bert.fine_tune(model, split, split, 3, 5, 1e-2, 0) == [30, 50, 40]
    assert [torch.equal(x, model.head.network.weight) for x in weights] == [False, True, False]


def test_an_epoch_of_batches_repeats_no_row():
    epoch = np.stack(list(itertools.islice(sst5_bert.batches(np.arange(203) % 17, 4, seed=0), 50)))
    assert (epoch.shape, len(np.unique(epoch))) == ((50, 4), 200)


def test_yelps_escapes_are_undone(tmp_path):
    file = tmp_path / "train.csv"
    file.write_bytes('\ufeff"5","Café, \\""wow\\"".\\nAgain"\r\n\r\n1,NA\r\n'.encode())
    found, labels = reviews.read_yelp_file(file)
    assert (found, labels.tolist()) == (['Café, "wow".\nAgain', "NA"], [4, 0])


def test_sst5_reads_the_same_with_a_spreadsheets_quotes(tmp_path):
    (tmp_path / "dev.tsv").write_text('0\ta " dull " film\n"0"\t"a "" dull "" film"\n')
    assert reviews.read_sst5_file(tmp_path / "dev.tsv").texts == ['a " dull " film'] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"stars,text\n1,bad\n", "line 1: each line must be stars from 1 to 5"),
        (b"1,bad\n0,worse\n", "line 2"),
        (b"1,bad, and cold\n", "a quoted text"),
        (b'1,"cut sho', "unexpected end of data"),
        (b"1,\n", "line 1"),
        (b"1,caf\xe9\n", "not UTF-8"),
        (b"", "is empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, usage_error, content, cause):
    (tmp_path / "train.csv").write_bytes(content)
    assert cause in usage_error(yelp_ordinal, tmp_path)


def test_a_folder_without_the_files_is_refused(tmp_path, usage_error):
    assert "either Yelp Full's train.csv or SST-5's" in usage_error(yelp_ordinal, tmp_path)
    assert "train.tsv" in usage_error(sst5_frozen, tmp_path)
    assert "must be above 0" in usage_error(sst5_bert, tmp_path, "--steps=0")
    assert "must name a .json file" in usage_error(sst5_frozen, tmp_path, f"--json={tmp_path / 'train.tsv'}")
