import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from dass import DassError
from dass.tubes import Config, Source
from dass.tubes.backbones import load_resnet
from dass.tubes.boxes import fit_anchors
from dass.tubes.corpus import read_corpus
from dass.tubes.detection import detect, select_boxes
from dass.tubes.network import (
    GramAttention,
    GridOutput,
    Record,
    Truth,
    build_network,
    decode_boxes,
    yowo_loss,
)
from dass.tubes.sampling import StoredVideo
from dass.video.store import Store
from tests.video.conftest import save_backbone

ANCHORS = torch.tensor([[0.25, 0.5], [0.5, 0.25]], dtype=torch.float64)


def network_of(config, classes=2):
    torch.manual_seed(0)
    names = list(map(str, range(classes)))
    return build_network(Record(config, Source(""), names, {}, [(8, 1)] * 3)).eval()


def plain_raw(objectness=0.1):
    """Two anchors on a grid of 2, each box its anchor's size at its cell's centre."""
    shape = (1, 2, 2, 2)
    parts = ((*shape, 2), 0.5), ((*shape, 2), 0.0), (shape, objectness), ((*shape, 2), 0.0)
    return GridOutput(*(torch.full(size, value, dtype=torch.float64) for size, value in parts))


def test_the_published_network_has_the_published_shape():
    with torch.device("meta"):
        network = network_of(Config.preset("published"), classes=24)
        clips = torch.zeros(1, 16, 224, 224, 3, dtype=torch.uint8)
        assert network.motion(clips).shape == (1, 2048, 7, 7)
        assert network.spatial(torch.zeros(1, 3, 224, 224)).shape == (1, 425, 7, 7)
        assert network(clips).logits.shape == (1, 5, 7, 7, 24)
    millions = [sum(p.numel() for p in part.parameters()) / 1e6 for part in network.children()]
    # ResNeXt-101 without its classifier, YOLOv2, and all of YOWO, as they are known.
    assert [*millions[:2], sum(millions)] == pytest.approx([47.5, 51.0, 121.1], abs=0.1)


def test_each_channel_attends_to_those_like_it():
    attention, x = GramAttention(), torch.randn(1, 3, 2, 2)
    assert attention(x).equal(x)
    attention.gamma.data.fill_(0.5)
    rows = x.view(3, 4)
    for row, result in zip(rows, attention(x).view(3, 4), strict=True):
        weights = torch.stack([row @ other for other in rows]).exp()
        torch.testing.assert_close(result, row + 0.5 * weights @ rows / weights.sum())


def test_a_box_is_its_cell_and_its_anchor():
    raw = plain_raw()
    raw.offsets[0, 1, 0, 1] = torch.tensor([0.2, 0.8])
    raw.log_sizes[0, 1, 0, 1, 1] = math.log(2)
    assert decode_boxes(raw, ANCHORS)[0, 1, 0, 1].tolist() == pytest.approx(
        [0.35, 0.15, 0.85, 0.65]
    )


def test_the_loss_is_its_four_terms():
    raw = plain_raw()
    raw.logits[0, 0, 1, 0, 1] = math.log(3)
    # The other anchor's box in that cell is made the same, and so is spared.
    raw.log_sizes[0, 1, 1, 0] = torch.tensor([0.5, 2.0]).log()
    truth = Truth(np.array([[0.125, 0.6, 0.375, 1.0]]), np.array([1]))
    box = (0.5 * 0.1**2 + 0.5 * math.log(0.8) ** 2) / 2
    rest = 5 * (0.1 - 0.8) ** 2 / 2 + 6 * 0.1**2 / 2 - 0.25**2 * math.log(0.75)
    assert float(yowo_loss(raw, ANCHORS, [truth])) == pytest.approx(box + rest)
    assert float(yowo_loss(raw, ANCHORS, [truth], box_weight=3)) == pytest.approx(3 * box + rest)
    nothing = Truth(np.zeros((0, 4)), np.zeros(0, int))
    assert float(yowo_loss(raw, ANCHORS, [nothing])) == pytest.approx(8 * 0.1**2 / 2)


def test_two_people_in_one_cell_are_both_learnt():
    raw = plain_raw()
    truth = Truth(np.array([[0.1, 0.0, 0.35, 0.5], [0.15, 0.0, 0.4, 0.5]]), np.array([0, 1]))
    raw.logits.requires_grad_()
    yowo_loss(raw, ANCHORS, [truth]).backward()
    assert raw.logits.grad[0, :, 0, 0].argmin(1).tolist() == [0, 1]


def test_nms_ranks_by_objectness_and_ignores_the_class():
    raw = plain_raw(objectness=0.009)
    raw.objectness[0, :, 0, 1], raw.objectness[0, 0, 1, 0] = torch.tensor([0.6, 0.7]), 0.2
    raw.logits[0, 0, 0, 1, 0], raw.logits[0, 1, 0, 1, 1] = 9, 0.1
    raw.log_sizes[0, 1, 0, 1] = torch.tensor([0.5, 1.0]).log()
    (kept,) = select_boxes(raw, ANCHORS, (100, 200, 3))
    assert kept.objectness == pytest.approx([0.7, 0.2])
    np.testing.assert_allclose(kept.boxes, [[125, 12.5, 175, 37.5], [25, 50, 75, 100]])


def test_anchors_are_the_clusters_of_the_shapes():
    centres = np.array([[0.05, 0.1], [0.4, 0.1], [0.2, 0.8]])
    sides = centres.repeat([50, 10, 30], 0) * np.random.default_rng(0).uniform(0.9, 1.1, (90, 2))
    np.testing.assert_allclose(fit_anchors(sides, 3), centres, rtol=0.05)
    assert fit_anchors(centres[:1], 2).tolist() == [[0.05, 0.1]] * 2


@pytest.mark.parametrize("bank", [False, True])
def test_each_frame_sees_the_clips_that_it_should_and_each_is_run_once(config, bank):
    config = replace(config, length=5, bank_length=4, bank_clips=3)
    network, seen, motions = network_of(config), [], []
    pictures = np.random.default_rng(0).integers(256, size=(22, 64, 64, 3), dtype=np.uint8)
    network.temporal.register_forward_hook(lambda _, x, y: seen.append(len(y)))
    network.fusion.register_forward_pre_hook(lambda _, x: motions.extend(x[0][:, :128]))
    assert len(list(detect(network, config, pictures, bank))) == 22
    assert sum(seen) == (6 if bank else 22)

    def motion(frames):
        return network.motion(torch.from_numpy(pictures[np.clip(frames, 0, 21)])[None])[0]

    for frame, own in enumerate(motions):
        expected = motion(range(frame - 4, frame + 1))
        if bank:
            nearest = sorted(range(0, 22, 4), key=lambda start: abs(start + 1.5 - frame))[:3]
            expected = sum(motion(range(start, start + 4)) for start in nearest) / 3
        torch.testing.assert_close(own, expected)


def test_boxes_move_with_their_pixels(data, config):
    (video, *_), random = read_corpus(Source(str(data))).train, np.random.default_rng(0)
    stored = StoredVideo(video, ["dark", "bright"], config, Store())
    for key in range(0, 24, 2):
        clip, truth = stored.sample(key, random)
        rows, columns = (clip[-1].max(2) > clip[-1].max() / 2).nonzero()
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(64 * truth.boxes[0], extent, atol=1)
        assert ["dark", "bright"][truth.classes[0]] == video.tubes[key >= 12].label


@pytest.mark.parametrize("kind", ["ConvNext", "MobileViT"])
def test_a_pretrained_backbone_sees_what_its_own_processor_gives(resnet, tmp_path, kind):
    import transformers

    folder = shutil.copytree(resnet, tmp_path / "model")
    settings = {"image_mean": [0.1, 0.2, 0.3], "do_resize": False, "do_center_crop": False}
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(folder)
    picture = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    model = transformers.AutoModel.from_pretrained(folder)
    own = model(**processor(picture, return_tensors="pt"), output_hidden_states=True)
    ours = load_resnet(str(folder))[0](torch.tensor(picture).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(ours, own.hidden_states[3], rtol=1e-4, atol=1e-4)


def test_a_pretrained_backbone_keeps_its_early_layers(resnet, tmp_path):
    network, stages = load_resnet(resnet)
    assert stages == [(8, 1), (16, 2), (24, 1)]
    assert not network.train().early.training and network.last.training
    assert {n.split(".")[0] for n, p in network.named_parameters() if p.requires_grad} == {"last"}
    with pytest.raises(DassError, match="must be a ResNet"):
        load_resnet(str(save_backbone(tmp_path)))
