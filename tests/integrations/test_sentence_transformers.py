import pytest
import sentence_transformers as st
import torch
from datasets import Dataset
from sentence_transformers import util
from sentence_transformers.sentence_transformer import losses
from torch.testing import assert_close

from tests.integrations.models import text_encoder
from tests.support.calls import Launches
from tilefuse.integrations import sentence_transformers as fused

BOTH = "query_to_doc", "doc_to_query"
FUSED = [
    {},
    {"similarity_fct": util.dot_score, "scale": 0.5},
    {"directions": BOTH},
    {"directions": BOTH, "partition_mode": "per_direction"},
    {"hardness_mode": "all_negatives"},  # of strength 0
]
NOT_FUSED = [
    {"similarity_fct": util.euclidean_sim},
    {"directions": (*BOTH, "query_to_query", "doc_to_doc")},
    {"hardness_mode": "in_batch_negatives", "hardness_strength": 2.0},
]


def results(module, cached, columns, options):
    embeddings = torch.randn(columns, 7, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()
    if cached:
        loss = module.CachedMultipleNegativesRankingLoss([torch.nn.Identity()], mini_batch_size=3, **options)
        reps = [[x.detach().requires_grad_() for x in column.split(3)] for column in embeddings]
        return loss.calculate_loss(reps, with_backward=True), [[x.grad for x in column] for column in reps]
    loss = module.MultipleNegativesRankingLoss(None, **options).compute_loss_from_embeddings(
        list(embeddings), None
    )
    return loss, torch.autograd.grad(loss, embeddings)


@pytest.mark.parametrize("options", FUSED + NOT_FUSED, ids=lambda x: "-".join(x))
@pytest.mark.parametrize("columns", [2, 4])
@pytest.mark.parametrize("cached", [False, True])
def test_every_option_gives_the_librarys_result(cached, columns, options):
    with Launches() as launches:
        actual = results(fused, cached, columns, options)
    assert bool(launches.seen) == (options in FUSED)
    assert_close(actual, results(losses, cached, columns, options), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("nested", [False, True], ids=["alone", "matryoshka"])
@pytest.mark.parametrize("name", fused.__all__)
def test_the_same_training_under_the_librarys_trainer(name, nested, tmp_path):
    words = ["owl", "heron", "finch", "wren", "swift", "robin", "crane", "stork"]
    data = Dataset.from_dict({"anchor": words, "positive": [x[::-1] for x in words], "negative": words[::-1]})

    def train(module):
        model = text_encoder(tmp_path)
        loss = getattr(module, name)(model, **{"mini_batch_size": 3} if "Cached" in name else {})
        loss = losses.MatryoshkaLoss(model, loss, [16, 8]) if nested else loss
        arguments = st.SentenceTransformerTrainingArguments(
            tmp_path,
            max_steps=4,
            optim="sgd",
            learning_rate=0.01,
            logging_steps=1,
            report_to="none",
            use_cpu=True,
        )
        trainer = st.SentenceTransformerTrainer(model, arguments, data, data, loss=loss)
        trainer.train()
        curve = [entry["loss"] for entry in trainer.state.log_history[:4]]
        return torch.tensor([*curve, trainer.evaluate()["eval_loss"]]), model.state_dict()

    assert_close(train(fused), train(losses), rtol=1e-4, atol=1e-5)
