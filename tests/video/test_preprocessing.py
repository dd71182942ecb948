"""A model sees what its own processor gives, and the features of 0.5.0 stay apart from others."""

import json

import numpy as np
import pytest
import torch
import transformers

from dass import DassError, load
from dass.data.origins import Extraction, origin_path, read_origin
from dass.federated.site_data import FeatureSchema
from dass.files import write_atomically
from dass.training import TrainConfig, train
from dass.video import Extractor, VideoPredictor, extract
from testing.films import sliding, write_film
from testing.models import SMALL

PICTURE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
UPGRADE = "dass 0.5.0.*extract every video again with --overwrite"


def save_model(folder, kind="MobileViT", **settings):
    """A tiny ResNet with the processor of another model."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    (model := transformers.ResNetModel(config).eval()).save_pretrained(folder)
    # As on the hub, the file leaves out what the processor's class decides.
    settings = {
        "image_processor_type": f"{kind}ImageProcessor",
        "size": 32,
        "crop_size": 32,
    } | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model


def embedded(extractor):
    with torch.inference_mode():
        return extractor.backbone.embed(next(extractor.backbone.prepare([PICTURE])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "settings", "changed"),
    [
        ("MobileViT", {}, True),
        (
            "EfficientNet",
            {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.48, 0.47, 0.47]},
            True,
        ),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 2 / 255}, True),
        ("CLIP", {}, True),
        ("ViT", {"do_rescale": False}, True),
        ("ViT", {}, False),
        ("ViT", {"do_normalize": False}, False),
        ("VideoMAE", {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.2, 0.3, 0.4]}, False),
    ],
)
def test_the_model_sees_what_its_own_processor_gives(tmp_path, kind, settings, changed):
    model, extractor = save_model(tmp_path, kind, **settings), Extractor(str(tmp_path))
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
    x = processor(PICTURE, return_tensors="pt").pixel_values.view(1, 3, 32, 32)
    expected = model(x).last_hidden_state.mean((2, 3))
    torch.testing.assert_close(embedded(extractor), expected, rtol=1e-4, atol=1e-4)
    assert ("scaling" in extractor.settings) == changed
    assert torch.equal(embedded(Extractor.like(extractor.settings)), embedded(extractor))


def test_the_size_is_the_processors(tmp_path):
    save_model(tmp_path, size=48)
    assert Extractor(str(tmp_path)).settings["size"] == 32


def test_a_processor_that_cannot_run_is_named(tmp_path):
    save_model(tmp_path, "ViT", size={"height": 32})
    with pytest.warns(UserWarning, match="only its stated mean and deviation"):
        assert "scaling" not in Extractor(str(tmp_path)).settings


def test_an_old_run_keeps_the_guessed_scaling_and_refuses_the_new(tmp_path):
    model, video = save_model(tmp_path), write_film(tmp_path / "a.mp4", sliding(2))
    new = Extractor(str(tmp_path))
    old = Extractor.like({key: v for key, v in new.settings.items() if key != "scaling"})
    x = torch.tensor(PICTURE).permute(2, 0, 1)[None] / 127.5 - 1
    torch.testing.assert_close(embedded(old), model(x).last_hidden_state.mean((2, 3)))
    (features,) = extract(video, tmp_path, old).written
    with pytest.raises(DassError, match=UPGRADE):
        extract(video, tmp_path, new)
    with pytest.raises(DassError, match=UPGRADE):
        Extraction(new.settings, 25, 25, None).check(read_origin(features), "a.npy")


def as_format_1(features):
    content = json.loads(origin_path(features).read_text()) | {"format_version": 1}
    del content["colours"]
    origin_path(features).write_text(json.dumps(content))


def test_old_colours_are_kept_for_old_features_and_runs_and_never_mixed(tmp_path, extractor):
    data, run = tmp_path / "data", tmp_path / "run"
    for n, name in enumerate(["hd", *"abcde"]):
        # Only "a" has the colour of "hd", since copies may not be on both sides of a split.
        colour, width = (220, 30 * max(n, 1), 90), 1280 if name == "hd" else 64
        write_film(tmp_path / f"{name}.mp4", [np.full((16, width, 3), colour, np.uint8)] * 4)
        write_atomically(data / f"groundTruth/{name}.txt", "x\nx\ny\ny\n")
    hd, small = tmp_path / "hd.mp4", sorted(tmp_path.glob("?.mp4"))
    for features in extract(small, data, extractor).written[1:]:
        as_format_1(features)
    with pytest.warns(UserWarning, match=UPGRADE):
        (old,) = extract(hd, data, extractor).written
    new, plain = extract([hd, small[0]], tmp_path / "new", extractor).written
    # The video was written with BT.601, so the old reading gives the colour of the small ones.
    np.testing.assert_allclose(np.load(old), np.load(plain), atol=1e-5)
    assert not np.allclose(np.load(old), np.load(new), atol=1e-3)

    config = TrainConfig(str(data), options=SMALL, epochs=1)
    train(config, run)
    record = json.loads((run / "run.json").read_text())
    del record["extraction"]["colours"]
    (run / "run.json").write_text(json.dumps(record))
    predictor = load(run)
    np.testing.assert_array_equal(VideoPredictor(predictor).features(hd).read(), np.load(old))
    assert predictor.predict(plain) == predictor.predict(old)
    with pytest.raises(DassError, match=UPGRADE):
        predictor.predict(new)

    extract(hd, data, extractor, overwrite=True)
    with pytest.raises(DassError, match=UPGRADE):
        train(config, tmp_path / "mixed")
    extract(small, data, extractor, overwrite=True)
    with pytest.raises(DassError, match="other extraction settings"):
        train(config, run, resume=True)


def test_sites_with_other_colours_are_not_mixed():
    plain, old, new = (
        FeatureSchema(False, 2, None, Extraction({}, 25, 25, None, n)) for n in (None, 1, 2)
    )
    with pytest.raises(DassError, match=UPGRADE):
        plain.merged_with(new).merged_with(old)
