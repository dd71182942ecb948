"""Videos that a player shows although a strict decoder objects, and damage that looks like them."""

from pathlib import Path

import av
import numpy as np
import pytest

from dass import DassError
from dass.video.decoding import open_video
from testing.films import numbered, numbers, sliding, write_cut, write_film

pytestmark = pytest.mark.filterwarnings("error")
_GOP = "open-gop=1:keyint=24:min-keyint=24:scenecut=0:bframes=3:b-adapt=0:repeat-headers=1"
CODECS = {
    "libx264": {"x264-params": _GOP},
    "libx265": {"x265-params": f"{_GOP}:log-level=none:pools=none", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "24", "deadline": "realtime"},
}


@pytest.fixture(scope="module")
def wholes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wholes")
    return {
        codec: write_film(folder / f"{codec}.mp4", sliding(120, 1), codec=codec, **options)
        for codec, options in CODECS.items()
    }


def packets(path):
    with av.open(path) as container:
        return [packet for packet in container.demux(video=0) if packet.size]


def cut(path, whole, early):
    """Starts `early` packets before the second key frame, which is frame 24."""
    second = [n for n, packet in enumerate(packets(whole)) if packet.is_keyframe][1]
    return write_cut(path, whole, second - early)


def shown(path):
    frames = list(open_video(path).frames())
    return [frame.item() for frame in frames], [frame.start for frame in frames]


@pytest.mark.parametrize("early", [0, 7])
@pytest.mark.parametrize(
    ("codec", "ending"),
    [
        *((c, e) for c in ("libx264", "libx265") for e in ("mp4", "mkv", "ts")),
        ("libvpx-vp9", "mkv"),
    ],
)
def test_a_cut_shows_every_frame_from_its_first_key_frame(wholes, tmp_path, codec, ending, early):
    path = cut(tmp_path / f"a.{ending}", wholes[codec], early)
    pictures, starts = shown(path)
    np.testing.assert_array_equal(pictures, shown(wholes[codec])[0][24:])
    with av.open(path) as container:
        key = next(packet for packet in container.demux(video=0) if packet.is_keyframe)
        first = key.pts * key.time_base - container.start_time / av.time_base
    np.testing.assert_allclose(starts, first + np.arange(96) / 25, atol=1e-3)


@pytest.mark.parametrize("place", [11, 30, 85])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_damage_after_a_cut_is_still_refused(wholes, tmp_path, codec, place):
    path = cut(tmp_path / "a.mp4", wholes[codec], 7)
    packet, content = packets(path)[place], bytearray(path.read_bytes())
    content[packet.pos + 6 : packet.pos + packet.size] = bytes(packet.size - 6)
    path.write_bytes(content)
    with pytest.raises(DassError, match="is damaged"):
        shown(path)


def test_theoras_still_frames_are_repeated():
    """PyAV has no Theora encoder, so libtheora wrote this file. Its repeats are empty packets."""
    path = Path(__file__).with_name("stored") / "still_frames.ogv"
    pictures, starts = shown(path)
    assert len(packets(path)) < 10
    assert numbers(pictures) == [0] * 4 + [10] + [20] * 6 + [30] * 19
    np.testing.assert_allclose(starts, np.arange(30) / 25)
    assert open_video(path).extent == (30, pytest.approx(1.2))


def bare(path, pictures, codec, fps=25):
    whole = write_film(path.with_suffix(".avi"), pictures, fps, codec=codec, bf="2", qmax="2")
    path.write_bytes(b"".join(map(bytes, packets(whole))))
    return path


@pytest.mark.parametrize("fps", [25, 30])
@pytest.mark.parametrize("codec", ["mpeg1video", "mpeg2video", "mpeg4"])
def test_a_bare_mpeg_stream_has_even_times(tmp_path, codec, fps):
    path = bare(tmp_path / "a.mpg", numbered(40), codec, fps)
    pictures, starts = shown(path)
    assert numbers(pictures) == list(range(40))
    np.testing.assert_allclose(starts, np.arange(40) / fps, atol=1e-6)
    assert open_video(path).extent == (40, pytest.approx(40 / fps, abs=1e-5))


def test_a_bare_mpeg_stream_that_ends_inside_a_frame_is_refused(tmp_path):
    path = bare(tmp_path / "a.mpg", sliding(40, 1), "mpeg2video")
    key = [packet for packet in packets(path) if packet.is_keyframe][2]
    path.write_bytes(path.read_bytes()[: key.pos + key.size // 2])
    with pytest.raises(DassError, match="is damaged"):
        shown(path)
