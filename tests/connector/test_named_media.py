"""Which media count as named by a client, through vLLM's own hashing of them."""

from types import SimpleNamespace

import pytest
from PIL import Image
from vllm.multimodal.parse import MultiModalDataParser, parse_mm_uuids
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.renderers.base import BaseRenderer
from vllm.v1.engine.input_processor import InputProcessor

from kvtier.kv_connector._vllm.named_media import first_named_token, tag_named_media

pytestmark = pytest.mark.every_release


@pytest.fixture
def identify(monkeypatch):
    """Gives the identifiers of two images. Only the model's own processor is stood in for."""

    def process(self, prompt, mm_data, mm_uuids, mm_processor_kwargs):
        items = MultiModalDataParser().parse_mm_data(mm_data)
        inputs = ProcessorInputs(prompt, items, parse_mm_uuids(mm_uuids), mm_processor_kwargs)
        return {"mm_hashes": inputs.get_mm_hashes("model", "blake3")}

    def identify(uuids, options):
        images = {"image": [Image.new("RGB", (2, 2), colour) for colour in ("red", "blue")]}
        inputs = BaseRenderer._process_multimodal(None, [], images, uuids, options)
        hashes = inputs["mm_hashes"]["image"]
        return hashes, [InputProcessor._get_mm_identifier(None, each, None) for each in hashes]

    monkeypatch.setattr(BaseRenderer, "_process_multimodal", process)
    monkeypatch.setattr(InputProcessor, "_get_mm_identifier", InputProcessor._get_mm_identifier)
    tag_named_media.__wrapped__()
    return identify


@pytest.mark.parametrize("options", [{}, {"size": 2}])
@pytest.mark.parametrize(
    ("uuids", "first"),
    [(None, None), ([None, None], None), ([None, "photo"], 50), (["ab" * 32, None], 10)],
)
def test_a_uuid_is_noticed_whatever_vllm_makes_of_it(identify, uuids, options, first):
    hashes, identifiers = identify(uuids and {"image": uuids}, options)
    items = [
        SimpleNamespace(identifier=name, mm_position=SimpleNamespace(offset=offset))
        for name, offset in zip(identifiers, (10, 50), strict=True)
    ]
    assert first_named_token(SimpleNamespace(mm_features=items)) == first
    for uuid, theirs, ours in zip(uuids or (None, None), hashes, identifiers, strict=True):
        assert uuid or ours == theirs
