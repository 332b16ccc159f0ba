import shutil

import pytest
from huggingface_hub import constants

from kvrelay.errors import StartupError
from kvrelay.weights.hub import fetch_model
from tests.support.hub import Hub


def test_offline_only_the_files_that_are_read_must_be_cached(llama, tmp_path, monkeypatch):
    shutil.copytree(llama.folder, tmp_path / "model")
    (tmp_path / "model/trainer_state.json").write_text("{}")
    with Hub() as hub:
        hub.push(tmp_path / "model")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        folder = fetch_model("maker/model", with_weights=True)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder / "trainer_state.json").unlink()
    assert fetch_model("maker/model", with_weights=True) == folder
    (folder / "generation_config.json").unlink()
    with pytest.raises(StartupError, match=r"generation_config\.json"):
        fetch_model("maker/model", with_weights=True)
