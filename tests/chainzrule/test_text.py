import json

import numpy as np
import pytest

from tests.support.tables import save_encoder, sentences
from tilefuse.chainzrule import text


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return save_encoder(tmp_path / "encoder")


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the encoder."""
    seen, encode = [], text._encode
    monkeypatch.setattr(text, "_encode", lambda model, texts: seen.extend(texts) or encode(model, texts))
    return seen


def test_the_embeddings_match_sentence_transformers_in_order(encoder, tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = ["very good food", "bad", "", "very good food"]
    vectors = text.embed(texts, encoder, cache=False)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, SentenceTransformer(str(encoder)).encode(texts), atol=1e-5)
    assert not (tmp_path / "cache").exists()


def test_loading_hides_the_progress_bar_and_restores_the_setting(encoder, capsys):
    from transformers.utils import logging

    before = logging.is_progress_bar_enabled()
    capsys.readouterr()
    text.embed(["good"], encoder)
    assert (capsys.readouterr().err, logging.is_progress_bar_enabled()) == ("", before)


def test_only_new_texts_are_encoded_and_a_full_hit_loads_no_model(encoder, encoded, monkeypatch):
    first = text.embed(["good", "bad"], encoder)
    encoded.clear()
    second = text.embed(["slow", "bad", "slow"], encoder)
    assert encoded == [text.PROBE, "slow"]
    monkeypatch.setattr(text, "_load", None)
    assert np.array_equal(text.embed(["bad", "slow", "good"], encoder), [first[1], second[0], first[0]])
    assert text.embed([], encoder).shape == (0, 12)


def test_a_changed_folder_gives_new_vectors(encoder):
    old = text.embed(["good"], encoder)
    save_encoder(encoder, seed=1)
    new = text.embed(["good"], encoder)
    assert not np.allclose(old, new, atol=0.1)
    assert np.array_equal(new, text.embed(["good"], encoder, cache=False))


def test_new_weights_under_one_hub_name_are_not_mixed_with_the_old(encoder, monkeypatch):
    monkeypatch.setattr(text, "_cache_key", lambda name: "owner/name")
    text.embed(["good"], encoder)
    save_encoder(encoder, seed=1)
    fresh = text.embed(["good", "bad"], encoder, cache=False)
    assert np.array_equal(text.embed(["good", "bad"], encoder), fresh)


def test_an_interruption_keeps_the_finished_chunks(encoder, encoded, monkeypatch):
    def stop(done, total):
        if done == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(text, "_CHUNK", 4)
    with pytest.raises(KeyboardInterrupt):
        text.embed(sentences(10), encoder, progress=stop)
    encoded.clear()
    assert text.embed(sentences(10), encoder).shape == (10, 12)
    assert len(encoded) == 1 + 2


def test_a_second_writer_may_store_the_same_texts_meanwhile(encoder):
    other = []
    vectors = text.embed(
        sentences(3), encoder, progress=lambda *_: other.append(text.embed(sentences(3), encoder))
    )
    assert np.array_equal(vectors, other[0])


def test_the_error_for_a_damaged_cache_names_its_file(encoder, tmp_path):
    text.embed(["good"], encoder, cache=tmp_path / "own")
    (file,) = (tmp_path / "own").iterdir()
    file.write_bytes(b"x" * 5000)
    with pytest.raises(OSError, match=f"{file.name}.*safe to delete"):
        text.embed(["good"], encoder, cache=tmp_path / "own")


def test_an_encoders_own_code_is_not_run(encoder):
    (encoder / "own.py").write_text("raise SystemExit('it ran')\nclass Module: pass\n")
    (encoder / "modules.json").write_text(
        json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Module"}])
    )
    with pytest.raises(ValueError, match=r"cannot load the text encoder.*third-party code"):
        text.embed(["good"], encoder)


@pytest.mark.parametrize("texts", ["good", ["good", None]])
def test_texts_must_be_strings(texts):
    with pytest.raises(TypeError, match="texts must be"):
        text.embed(texts, cache=False)
