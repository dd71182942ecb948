import pytest
import torch

from dass.video import Extractor
from tests.stack.conftest import dass  # noqa: F401


def save_backbone(folder, seed=0):
    """DINOv2's architecture, tiny and untrained: 32 channels from 32 × 32 pixels."""
    import transformers

    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"size": 32, "crop_size": 32, "image_mean": [0.4, 0.5, 0.6], '
        '"image_std": [0.2, 0.25, 0.3]}'
    )
    return folder


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return str(save_backbone(tmp_path_factory.mktemp("backbone")))


@pytest.fixture(scope="session")
def extractor(backbone):
    return Extractor(backbone, device="cpu")
