"""Decodes a video's frames one at a time, as a player shows them: upright, square pixels, RGB."""

import functools
import hashlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import av
from av.container import InputContainer
from PIL import Image, ImageSequence

from dass.data import limits, video_files
from dass.data.origins import COLOURS
from dass.data.video_files import read_picture
from dass.errors import DassError
from dass.video.clock import Item, Timed, timed
from dass.video.colours import Converter, check_size, depends_on_version
from dass.video.colours import Picture as Picture
from dass.video.packets import DamageError, is_repeat, shown_frames, stamp_of

# The item is a function that converts the frame to RGB, so that skipping a frame is cheap.
Frame = Timed[Callable[[], Picture]]
_Part = TypeVar("_Part", av.VideoFrame, "av.Packet[av.VideoStream]")

# Only containers that cannot refer to another file or a URL. FFmpeg goes by content, not by suffix.
_CONTAINERS = (
    "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mxf,dv,gif,yuv4mpegpipe,nut,ivf,"
    "h264,hevc,mpegvideo,m4v"
)
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
_SLACK_SECONDS = 0.5
_DAMAGED = "is damaged or cut short; re-encode it with ffmpeg to keep the readable part"


class Extent(NamedTuple):
    frames: int
    seconds: float

    @property
    def fps(self) -> float:
        return self.frames / self.seconds


def open_video(path: Path, fps: float | None = None, colours: int = COLOURS) -> "VideoSource":
    """`fps` is the frame rate of a folder of images, or of a file that states none.

    `colours` is the version of the colour conversion.
    """
    video_files.check_local(path)
    if not path.is_dir():
        return VideoFile(path, fps, colours)
    if fps is None:
        raise DassError(f"{path}: a folder of images has no timestamps; pass --fps, its frame rate")
    return ImageFolder(path, fps)


def open_clip(path: Path) -> "VideoSource":
    """Opens a video whose times do not matter, so that it needs no frame rate."""
    return open_video(path, fps=1)


def read_pictures(path: Path) -> Iterator[Picture]:
    return (frame.item() for frame in open_clip(path).frames())


class VideoFile:
    def __init__(self, path: Path, fps: float | None = None, colours: int = COLOURS) -> None:
        self.path, self.fps, self._version = path, fps, colours
        # The version of the colour conversion, once a decoded frame has depended on it.
        self.colours: int | None = None
        if fps is None:
            # Refuse now, also if the frames will not be read because their features exist.
            _ = self._even_step

    def digest(self) -> str:
        return _digest([self.path])

    @functools.cached_property
    def _even_step(self) -> float | None:
        """The seconds of every frame, or None if the file has timestamps of its own."""
        with self._opened() as (container, stream):
            if _has_placeholder_times(self.path, container.format.name):
                rate = self.fps
            elif all(
                packet.pts is None and packet.dts is None for packet in container.demux(stream)
            ):
                # The stream's other rates are FFmpeg's default of 25, whatever the stream states.
                rate = float(stream.codec_context.framerate or 0) or self.fps
            else:
                return None
        if rate is None:
            raise DassError(
                f"{self.path}: the stream has no timestamps and no frame rate; pass --fps, the "
                "rate at which it was recorded"
            )
        return 1 / rate

    def _timed(
        self, stamped: Iterable[tuple[Item, float | None]], step: float, zero: float | None = None
    ) -> Iterator[Timed[Item]]:
        if self._even_step is None:
            return timed(stamped, step, zero)
        return timed(((item, None) for item, _ in stamped), self._even_step)

    @functools.cached_property
    def extent(self) -> Extent:
        """Counts the packets without decoding them. The decoder may give a few frames fewer."""
        with self._opened() as (container, stream):
            packets = (p for p in container.demux(stream) if p.size or is_repeat(p))
            stamps = _restamped(container, ((p, stamp_of(p)) for p in packets if not p.is_discard))
            frames, seconds = 0, 0.0
            for each in self._timed(stamps, _frame_seconds(stream)):
                frames, seconds = frames + 1, each.end
        if frames == 0:
            raise DassError(f"{self.path}: has no frames")
        limits.check_extent((frames, 1), self.path)
        return Extent(frames, seconds)

    def frames(self) -> Iterator[Frame]:
        """Decodes from the start every time, because a seek can only land on a key frame."""
        with self._opened() as (container, stream):
            stamped = _restamped(container, shown_frames(self._opened))
            step, zero = _frame_seconds(stream), _start_time(container)
            last, convert, aspect = None, None, float(stream.sample_aspect_ratio or 1)
            for last in self._timed(stamped, step, zero):
                convert = convert or Converter(self.path, last.item, aspect, self._version)
                if depends_on_version(last.item):
                    self.colours = self._version
                yield Timed(functools.partial(convert, last.item), last.start, last.end)
            if last is None:
                raise DassError(f"{self.path}: has no frame that can be decoded")
            stated = 0.0 if self._even_step else _header_seconds(container, stream)
            if stated > last.end + _SLACK_SECONDS:
                warnings.warn(
                    f"{self.path}: ends after {last.end:.1f} s of the {stated:.1f} s in its "
                    "header; it may be cut short",
                    stacklevel=1,
                )

    @contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        problem = "not a video in a supported format; playlists are not supported"
        try:
            if self.path.stat().st_size == 0:
                raise DassError(f"{self.path}: is empty")
            # Pass an open file: FFmpeg would run a name such as "concat:a|b" as a command.
            with (
                self.path.open("rb") as file,
                av.open(file, "r", container_options=_OPTIONS) as opened,
            ):
                cover = av.stream.Disposition.attached_pic
                streams = [s for s in opened.streams.video if not s.disposition & cover]
                if not streams or streams[0].codec_context is None:
                    raise DassError(f"{self.path}: has no video stream that can be decoded")
                check_size(
                    self.path, streams[0].codec_context.width, streams[0].codec_context.height
                )
                problem = _DAMAGED
                yield opened, streams[0]
        except (av.FFmpegError, DamageError) as error:
            raise DassError(f"{self.path}: {problem}") from error
        except OSError as error:
            raise DassError(f"{self.path}: {error.strerror}") from error


def _restamped(
    container: InputContainer, stamped: Iterable[tuple[_Part, float | None]]
) -> Iterator[tuple[_Part, float | None]]:
    """Adds up the durations in bare MPEG-1 or MPEG-2, for which FFmpeg's timestamps have gaps."""
    is_bare, time = container.format.name == "mpegvideo", 0.0
    for part, stamp in stamped:
        yield part, time if is_bare else stamp
        if is_bare:
            time += float((part.duration or 0) * (part.time_base or 0))


def _has_placeholder_times(path: Path, container: str) -> bool:
    """Whether the header leaves the rate at 0, for which FFmpeg makes up timestamps."""
    if container == "gif":
        with Image.open(path) as image:
            return not any(frame.info.get("duration") for frame in ImageSequence.Iterator(image))
    with path.open("rb") as file:
        head = file.read(4096)
    if container == "avi":
        # The main header has no time per frame, and the stream's has a scale or a rate of 0.
        zero = rb"avih.{4}\0{4}.*?strh.{4}vids.{16}(.{4})?\0{4}"
        return re.search(zero, head, re.DOTALL) is not None
    return container == "yuv4mpegpipe" and not re.match(rb".* F[1-9]\d*:[1-9]", head)


def _start_time(container: InputContainer) -> float | None:
    """Players count time from the start of the file, where sound may precede the picture."""
    if container.start_time is None or container.format.name == "avi":
        return None
    return container.start_time / av.time_base


def _frame_seconds(stream: av.VideoStream) -> float:
    return 1 / float(stream.guessed_rate or stream.average_rate or 25)


def _header_seconds(container: InputContainer, stream: av.VideoStream) -> float:
    if container.format.name == "avi":
        return stream.frames * float(stream.time_base or 0)
    if container.format.name in ("mpegvideo", "m4v"):
        # FFmpeg only estimates the duration of a bare stream, from its bit rate.
        return 0.0
    if stream.duration and stream.time_base and "matroska" not in container.format.name:
        return float(stream.duration * stream.time_base)
    # Matroska's duration covers the longest track, which may be sound. Use the video track's tag.
    text = stream.metadata.get("DURATION", "")
    if match := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", text):
        end = 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
        return end - (container.start_time or 0) / av.time_base
    return 0.0


class ImageFolder:
    colours = None

    def __init__(self, path: Path, fps: float) -> None:
        self.path, self.fps, self.images = path, fps, video_files.images_in(path)
        if not self.images:
            raise DassError(f"{path}: holds no images")
        self.extent = Extent(len(self.images), len(self.images) / fps)

    def digest(self) -> str:
        return _digest(self.images)

    def frames(self) -> Iterator[Frame]:
        shape = _read_image(self.images[0]).shape
        for index, path in enumerate(self.images):
            start, end = (round(n / self.fps, 6) for n in (index, index + 1))
            yield Timed(functools.partial(_read_image, path, shape), start, end)


VideoSource = VideoFile | ImageFolder


def _read_image(path: Path, shape: tuple[int, ...] | None = None) -> Picture:
    picture = read_picture(path)
    if shape not in (None, picture.shape):
        raise DassError(f"{path}: is not the same size as the folder's first image")
    return picture


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise DassError(f"{path}: {error.strerror}") from error
    return digest.hexdigest()
