"""Text embeddings from a frozen sentence-transformers model, cached on disk."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilefuse.utils.devices import find_device
from tilefuse.utils.extras import train_extra

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# This text's embedding is a fingerprint of the encoder. Saved models store it, so it must not change.
PROBE = "A quick look at 12 tables, and what they say."
_CHUNK = 512  # texts per transaction, which is the most that an interruption loses


def embed(
    texts: Iterable[str],
    encoder: str | os.PathLike[str] = DEFAULT_ENCODER,
    *,
    device: str | torch.device = "auto",
    cache: bool | str | os.PathLike[str] = True,
    progress: Callable[[int, int], None] | None = None,
) -> np.ndarray:
    """Embeds texts with a frozen sentence-transformers model.

    Only texts that are not in the cache are encoded. If all are cached, the model is not loaded.

    Reference: Reimers and Gurevych, 2019, "Sentence-BERT: Sentence Embeddings using Siamese BERT-Networks".

    Args:
        texts: N strings.
        encoder: A Hugging Face Hub name or a local folder. Custom code in it is never run.
        device: "auto", "cpu", "cuda" or "cuda:N".
        cache: A folder, False for no cache, or True for `tilefuse/text` under `XDG_CACHE_HOME` or
            `~/.cache`.
        progress: Called as `progress(done, total)` before each chunk of uncached texts.

    Returns:
        float32 (N, D) embeddings, in the order of `texts`.

    Example:
        A tiny local BERT stands in for the default encoder, which would be downloaded.

        >>> from transformers import BertConfig, BertModel, BertTokenizer
        >>> from tilefuse.chainzrule.text import embed
        >>> BertModel(BertConfig(hidden_size=12, num_hidden_layers=1)).save_pretrained("encoder")
        >>> _ = BertTokenizer().save_pretrained("encoder")
        >>> embed(["good food", "slow service"], "encoder", cache=False).shape
        (2, 12)
    """
    if isinstance(texts, str):
        raise TypeError("texts must be a sequence of strings; got one string")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"texts must be strings; texts[{index}] is {text!r}")
    device = find_device(device)
    name = os.path.expanduser(encoder)
    unique_texts = list(dict.fromkeys([PROBE, *texts]))
    with _open_cache(cache, name) as store:
        vectors = _look_up(store, unique_texts)
        if len(vectors) < len(unique_texts):
            model = _load(name, device)
            probe = _encode(model, [PROBE])[0]
            if PROBE not in vectors or not same_encoder(vectors[PROBE], probe):  # the hub has new weights
                vectors = {PROBE: probe}
                with store:
                    if not same_encoder(_look_up(store, [PROBE]).get(PROBE, probe), probe):
                        store.execute("DELETE FROM vectors")
                    _insert(store, vectors)
            new = sorted((x for x in unique_texts if x not in vectors), key=len)  # sorted to reduce padding
            for start in range(0, len(new), _CHUNK):
                if progress is not None:
                    progress(start, len(new))
                chunk = new[start : start + _CHUNK]
                encoded = dict(zip(chunk, _encode(model, chunk), strict=True))
                with store:
                    _insert(store, encoded)
                vectors |= encoded
    return np.array([vectors[x] for x in texts], np.float32).reshape(len(texts), len(vectors[PROBE]))


def same_encoder(probe: np.ndarray, other: np.ndarray) -> bool:
    """Whether two embeddings of `PROBE` agree to within the rounding differences between devices."""
    return probe.shape == other.shape and bool(np.linalg.norm(probe - other) <= 5e-3 * np.linalg.norm(probe))


def _load(name: str, device: torch.device) -> Any:
    with train_extra():
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

    bars_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # it would interleave with the caller's output
    try:
        return SentenceTransformer(name, device=str(device), trust_remote_code=False).float().eval()
    except Exception as error:  # the hub, the tokenizers and safetensors each raise their own types
        raise ValueError(f"cannot load the text encoder {name}: {' '.join(str(error).split())}") from error
    finally:
        if bars_enabled:
            logging.enable_progress_bar()


def _encode(model: Any, texts: list[str]) -> np.ndarray:
    vectors = np.asarray(model.encode(texts, show_progress_bar=False), np.float32)
    if not np.isfinite(vectors).all():
        raise ValueError("the text encoder gave a vector that is not finite")
    return vectors


@contextlib.contextmanager
def _open_cache(cache: bool | str | os.PathLike[str], encoder: str) -> Iterator[sqlite3.Connection]:
    """Opens the encoder's SQLite cache. Transactions make it safe against kills and concurrent processes."""
    path: Path | str = ":memory:"
    if cache is not False:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "tilefuse" / "text" if cache is True else Path(cache).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{_digest(_cache_key(encoder)).hex()[:32]}.sqlite"
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=120)) as store:
            store.execute("CREATE TABLE IF NOT EXISTS vectors (text BLOB PRIMARY KEY, vector BLOB)")
            yield store
    except sqlite3.Error as error:
        raise OSError(
            f"cannot use the cache of text vectors {path}: {error}; it is safe to delete"
        ) from error


def _cache_key(encoder: str) -> str:
    """The hub name, or for a folder the paths, sizes and timestamps of its files."""
    if not os.path.isdir(encoder):
        return encoder
    states = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns, file.stat().st_ctime_ns)
        for file in sorted(Path(encoder).resolve().rglob("*"))
        if file.is_file() and ".sqlite" not in file.name
    ]
    return repr(states)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _look_up(store: sqlite3.Connection, texts: list[str]) -> dict[str, np.ndarray]:
    found = {}
    for text in texts:
        for (vector,) in store.execute("SELECT vector FROM vectors WHERE text = ?", [_digest(text)]):
            found[text] = np.frombuffer(vector, "<f4")
    return found


def _insert(store: sqlite3.Connection, vectors: dict[str, np.ndarray]) -> None:
    rows = [(_digest(text), vector.astype("<f4").tobytes()) for text, vector in vectors.items()]
    store.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
