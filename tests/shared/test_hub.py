import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from kvrelay.errors import StartupError
from kvrelay.options import ClusterOptions
from kvrelay.weights.hub import ADAPTER_FILES, fetch_model
from kvrelay.weights.peft import fetch_adapters
from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield hub


def test_adapters_and_pooling_files_are_fetched_and_other_copies_are_not(hub, tmp_path):
    for name in (*ADAPTER_FILES, "1_Pooling/config.json", "onnx/config.json", "optimizer.pt"):
        (path := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    hub.push(tmp_path / "repo")
    (module,) = fetch_adapters(ClusterOptions(lora_modules=("a=maker/model",))).lora_modules
    assert sorted(x.name for x in Path(module.removeprefix("a=")).iterdir()) == ADAPTER_FILES
    folder = fetch_model("maker/model", with_weights=False)
    assert [each.parent.name for each in folder.glob("*/*")] == ["1_Pooling"]


def test_offline_only_the_files_that_are_read_must_be_cached(hub, llama, tmp_path, monkeypatch):
    shutil.copytree(llama.folder, tmp_path / "model")
    (tmp_path / "model/trainer_state.json").write_text("{}")
    hub.push(tmp_path / "model")
    folder = fetch_model("maker/model", with_weights=True)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder / "trainer_state.json").unlink()
    assert fetch_model("maker/model", with_weights=True) == folder
    (folder / "generation_config.json").unlink()
    with pytest.raises(StartupError, match=r"generation_config\.json"):
        fetch_model("maker/model", with_weights=True)
