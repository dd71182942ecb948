import json
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch

from dass import DassError
from dass.data.origins import read_origin
from dass.files import locked
from dass.video import Extractor, Monitor, extract, flow
from dass.video.decoding import open_video
from dass.video.hub import as_picture
from dass.video.pipeline import prefetch, resized, windows
from testing.films import numbered, sliding, write_film
from testing.shared import shared
from tests.stack.conftest import snapshot
from tests.video.conftest import save_backbone


@pytest.fixture
def videos(tmp_path):
    for seed, name in enumerate("abc"):
        write_film(tmp_path / f"videos/{name}.mp4", sliding(20 + seed, 1, seed=seed))
    return tmp_path / "videos"


def test_features_are_the_models_own_for_each_frame(videos, tmp_path, backbone, extractor):
    import transformers

    extract(videos / "b.mp4", tmp_path, extractor)
    frames = np.stack([resized(f.item(), 32, 32) for f in open_video(videos / "b.mp4").frames()])
    x = torch.tensor((frames / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.25, 0.3]).permute(0, 3, 1, 2)
    states = transformers.AutoModel.from_pretrained(backbone)(x.float()).last_hidden_state.detach()
    features = np.load(tmp_path / "features/b.npy")
    assert features.shape == (32, 21) and features.dtype == np.float32
    np.testing.assert_allclose(
        features.T, torch.cat([states[:, 0], states[:, 1:].mean(1)], 1), atol=1e-5
    )


def test_the_real_clips_get_a_vector_for_each_frame(tmp_path, extractor):
    written = extract(shared("data/clips"), tmp_path, extractor).written
    assert [np.load(path).shape[1] for path in written] == [164, 581, 355]


@pytest.mark.parametrize("kind", ["ResNet", "ViT", "XCLIP"])
def test_other_kinds_of_model_give_the_same_features_each_time(videos, tmp_path, kind):
    import transformers

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = small | {"image_size": 32, "patch_size": 16, "intermediate_size": 16}
    if kind == "XCLIP":
        vision |= {"num_frames": 3, "mit_hidden_size": 16, "mit_num_attention_heads": 2}
        config = transformers.XCLIPConfig(
            text_config=small, vision_config=vision, projection_dim=16, prompt_layers=1
        )
        model = transformers.XCLIPModel(config)
    elif kind == "ViT":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**vision))
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 32], depths=[1, 1])
        model = transformers.ResNetForImageClassification(config)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text('{"size": 32, "crop_size": 32}')
    first = Extractor(str(tmp_path / "model"))
    (one,) = extract(videos / "a.mp4", tmp_path / "1", first).written
    (two,) = extract(videos / "a.mp4", tmp_path / "2", Extractor.like(first.settings)).written
    assert np.load(one).shape == (32, 20) and one.read_bytes() == two.read_bytes()


def test_a_model_that_lacks_weights_is_refused(tmp_path):
    config = save_backbone(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(DassError, match="has no weights for"):
        Extractor(str(tmp_path))


@pytest.mark.parametrize("method", flow.METHODS)
def test_flow_is_right_then_down_and_zero_between_repeats_and_at_the_ends(method):
    first, second = sliding(2, right=2, down=-1)
    moving = list(flow.with_flow([first, second, second], method, backward=True))
    np.testing.assert_allclose(np.median(moving[0].forward, (0, 1)), [2, -1], atol=0.15)
    np.testing.assert_allclose(np.median(moving[1].backward, (0, 1)), [-2, 1], atol=0.15)
    for still in (moving[0].backward, moving[1].forward, moving[2].backward, moving[2].forward):
        assert not still.any()
    red, green, blue = np.median(as_picture(moving[0].forward), (0, 1))
    assert red > 200 and green < 50 and blue > 200


def test_the_motion_stream_follows_the_images_channels(videos, tmp_path, backbone, extractor):
    (plain,) = extract(videos / "a.mp4", tmp_path / "1", extractor).written
    (both,) = extract(videos / "a.mp4", tmp_path / "2", Extractor(backbone, motion=True)).written
    images, motion = np.split(np.load(both), 2)
    np.testing.assert_array_equal(images, np.load(plain))
    # Only the last frame is still.
    distances = np.linalg.norm(motion - motion[:, :1], axis=0)
    assert distances[-1] > 3 * distances[:-1].max()


@pytest.mark.parametrize(
    ("times", "fps", "picked"),
    [
        ([0, 40, 80, 120, 160, 200], 12.5, [0, 2, 4]),
        ([0, 33, 67, 100, 133, 167], 30, [0, 1, 2, 3, 4, 5]),
        ([0, 30, 60, 350, 380, 410], 10, [0, 2, 2, 2, 4]),
    ],
)
def test_resampling_takes_the_frame_on_show_at_each_time(tmp_path, extractor, times, fps, picked):
    video = write_film(tmp_path / "a.mkv", numbered(6), fps=30, times=times)
    (every,) = extract(video, tmp_path / "1", extractor).written
    (some,) = extract(video, tmp_path / "2", extractor, fps=fps).written
    assert read_origin(some).picked.tolist() == picked
    np.testing.assert_allclose(np.load(some), np.load(every)[:, picked], atol=1e-5)


def test_a_corrupt_video_is_named_and_the_others_go_on(dass, videos, tmp_path, backbone):
    whole = (videos / "b.mp4").read_bytes()
    (videos / "b.mp4").write_bytes(whole[:1000])
    command = "extract", videos, "--out", tmp_path / "data", "--backbone", backbone
    result = dass(*command)
    assert result.code == 1 and f"error: {videos / 'b.mp4'}: " in result.err
    features = tmp_path / "data/features"
    assert sorted(p.name for p in features.glob("*.npy*")) == ["a.npy", "c.npy"]
    (videos / "b.mp4").write_bytes(whole)
    before = (features / "a.npy").stat().st_mtime_ns
    result = dass(*command)
    assert result.code == 0 and ": 1. There already: 2." in result.err
    assert (features / "a.npy").stat().st_mtime_ns == before


def test_a_stop_leaves_no_partial_file_and_no_thread_and_loses_nothing(videos, tmp_path, extractor):
    class Stopping(Monitor):
        def advanced(self, steps):
            assert (tmp_path / "features/a.npy").read_bytes() == before[tmp_path / "features/a.npy"]
            raise KeyboardInterrupt

    extract(videos / "a.mp4", tmp_path, extractor)
    before, threads = snapshot(tmp_path), threading.active_count()
    for name in "ab":
        with pytest.raises(KeyboardInterrupt):
            extract(videos / f"{name}.mp4", tmp_path, extractor, overwrite=True, monitor=Stopping())
    assert snapshot(tmp_path) == before and threading.active_count() == threads


def test_features_made_another_way_are_neither_mixed_nor_replaced(
    videos, tmp_path, backbone, extractor
):
    extract(videos / "a.mp4", tmp_path, extractor)
    other = Extractor(str(save_backbone(tmp_path / "other", seed=1)))
    before = snapshot(tmp_path / "features")
    for given, fps, cause in (
        (Extractor(backbone, motion=True), None, "motion False, not True"),
        (Extractor(backbone, size=40), None, "size 32, not 40"),
        (other, None, "not .*other"),
        (extractor, 5, "no --fps"),
    ):
        with pytest.raises(DassError, match=rf"a\.npy: was made with .*{cause}"):
            extract(videos, tmp_path, given, fps=fps)
    write_film(videos / "a.mp4", numbered(20))
    assert (
        "was made from a video other than"
        in extract(videos / "a.mp4", tmp_path, extractor).failures[0]
    )
    assert snapshot(tmp_path / "features") == before
    np.save(tmp_path / "features/b.npy", np.ones((3, 4)))
    with pytest.raises(DassError, match=r"b\.npy: was not made by dass extract"):
        extract(videos, tmp_path, extractor)
    assert len(extract(videos, tmp_path, other, overwrite=True).written) == 3


def test_two_extractions_do_not_share_a_folder(videos, tmp_path, extractor):
    with locked(tmp_path / "features"), pytest.raises(DassError, match="is extracting into it"):
        extract(videos, tmp_path, extractor)


def test_memory_does_not_grow_with_the_video(tmp_path, backbone):
    peaks, extractor = [], Extractor(backbone, motion=True)
    for repeats in (2, 12):
        video = write_film(tmp_path / f"{repeats}.mp4", sliding(64, 1) * repeats)
        tracemalloc.start()
        extract(video, tmp_path, extractor)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The further frames would take 2 MB even at the network's size.
    assert peaks[1] < peaks[0] + 500_000


def test_the_next_batch_is_made_while_this_one_is_used():
    made = [threading.Event() for _ in range(9)]

    def making():
        for event in made:
            event.set()
            yield event

    batches = prefetch(making())
    next(batches)
    assert made[1].wait(60)
    batches.close()
    assert not made[3].is_set()


def test_windows():
    assert list(windows([1, 2], 2, 1, lambda end: -end)) == [[-1, -1, 1, 2], [-1, 1, 2, -2]]


def test_a_url_is_refused_before_any_model_is_fetched(dass, tmp_path):
    result = dass("extract", "http://127.0.0.1:1/a.mp4", "--out", tmp_path, "--backbone", tmp_path)
    result.assert_error("is a URL")


def test_the_core_needs_no_video_and_a_missing_extra_says_how_to_install_it(tmp_path):
    script = (
        "import sys; sys.modules['av'] = None; import dass.training, dass.study, dass.cli\n"
        "assert not {'dass.video.decoding', 'cv2', 'transformers'} & set(sys.modules)\n"
        "dass.cli.main(['extract', 'a.mp4', '--out', 'data'])"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 1 and result.stderr.strip().endswith('pip install "dass[video]"')
    assert result.stderr.startswith("error: ")


def test_shrinking_a_large_frame_averages_fine_stripes():
    stripes = np.tile(np.array([0, 200], np.uint8), (360, 320))
    np.testing.assert_allclose(resized(stripes, 32, 32), np.full((32, 32), 100), atol=1)
