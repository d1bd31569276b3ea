import pytest

from greenroom.hub.convert import convert_safetensors
from greenroom.weights.types import TYPES
from tests.support.tiny_bert import write_bert


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert") / "tiny-bert")


@pytest.fixture(scope="session")
def tiny_bert(bert_folder):
    return convert_safetensors(bert_folder, bert_folder.parent / "tiny-bert.gguf", kind=TYPES["F32"])
