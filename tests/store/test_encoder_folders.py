"""Converting sentence-transformers' folders. slow/test_real_encoders.py has published ones."""

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.files.parts import ENCODER_TYPES
from jmodels_cli.store import hub_cache
from jmodels_cli.store.convert import convert
from raw_folder import encoder_folder

QUERY, TEXTS = "the rain", ["it is a train", "Three \xe9\xe9", "rain " * 40]


@pytest.mark.parametrize("classifies", [False, True])
@pytest.mark.parametrize("kind", ENCODER_TYPES)
def test_it_matches_transformers(transformers, tmp_path, kind, classifies):
    import torch

    folder = encoder_folder(kind, classifies).write(tmp_path / "source")
    convert(folder, tmp_path / "out", "F32", "name")
    with Model.load(tmp_path / "out") as model:
        limit = model._loaded.context.size
        found = (
            model.rerank(QUERY, TEXTS, truncate=True)
            if classifies
            else model.embed(TEXTS, truncate=True)
        )
    assert limit == (30 if not classifies else 40 if kind == "bert" else 38)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    auto = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
    theirs = auto.from_pretrained(folder, dtype=torch.float32)
    options = {"max_length": limit, "truncation": True, "return_token_type_ids": kind == "bert"}
    for text, ours in zip(TEXTS, found, strict=True):
        inputs = tokenizer(*[QUERY] * classifies, text, return_tensors="pt", **options)
        np.testing.assert_allclose(ours, theirs(**inputs)[0][0, 0].detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", [{"type": "models.Dense", "path": "2"}], "Dense module"),
        ("modules.json", [5], "malformed"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pools by"),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "limit on tokens"),
    ],
)
def test_what_cannot_be_converted(tmp_path, file, content, message):
    folder = encoder_folder()
    folder.files[file] = content
    with pytest.raises(JModelsError, match=message):
        Model.load(folder.write(tmp_path))


def test_a_download_that_lacks_the_pooling_is_not_taken_for_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_cache, "hub_folder", lambda: tmp_path)
    snapshot = hub_cache.repository_folder("acme/bert") / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    encoder_folder().write(snapshot)
    assert hub_cache.find("acme/bert", [], False) == snapshot
    (snapshot / "modules.json").unlink()
    assert hub_cache.find("acme/bert", [], False) is None
    hub_cache.note_no_modules(snapshot)
    assert hub_cache.find("acme/bert", [], False) == snapshot
