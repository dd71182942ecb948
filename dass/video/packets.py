"""Turns a stream's packets into the frames that a player shows, and tells damage from a cut."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

import av
from av.container import InputContainer

from dass.data.video_files import MAX_PIXELS

Opener = Callable[[], AbstractContextManager[tuple[InputContainer, av.VideoStream]]]
# A frame and its timestamp in seconds.
Stamped = tuple[av.VideoFrame, float | None]

# After a cut, H.264 may name frames from before it until 16 reference frames have replaced them.
# This many packets also cover the frames between those.
_AFTER_A_CUT = 64
_IDR_SLICE = 5


class DamageError(Exception):
    """The demuxer or the decoder marked a part of the stream as damaged."""


def stamp_of(packet: "av.Packet[av.VideoStream]") -> float | None:
    return None if packet.pts is None else float(packet.pts * (packet.time_base or 0))


def is_repeat(packet: "av.Packet[av.VideoStream]") -> bool:
    """Theora writes an empty packet for a frame that equals the one before it."""
    return not packet.size and packet.pts is not None


def shown_frames(opened: Opener) -> Iterator[Stamped]:
    """Decodes strictly, and starts again if the first error may only be due to a cut."""
    shown = 0
    with opened() as (container, stream):
        try:
            for each in _decoded(stream, container.demux(stream)):
                shown += 1
                yield each
            return
        except av.FFmpegError:
            if shown > _AFTER_A_CUT:
                raise
            with opened() as (again, own):
                packets = again.demux(own)
                first = next(packets)
                key = next((p for p in itertools.chain([first], packets) if p.is_keyframe), None)
                is_open = key is not None and _is_open_gop(own, key)
                if key is None or not (is_open or (key is not first and shown == 0)):
                    raise
    with opened() as (container, stream), opened() as (_, checker):
        # A player shows nothing before the first key frame.
        packets = itertools.dropwhile(lambda p: not p.is_keyframe, container.demux(stream))
        if is_open:
            packets = _checked(checker, packets)
        yield from itertools.islice(_decoded(stream, packets, strict=not is_open), shown, None)


def _configure(stream: av.VideoStream, strict: bool) -> None:
    # Without "explode", the decoder conceals some damage silently.
    detection = {"err_detect": "explode"} if strict else {}
    stream.codec_context.options = {**detection, "max_pixels": str(MAX_PIXELS)}
    stream.codec_context.thread_type = "AUTO"


def _decoded(
    stream: av.VideoStream, packets: Iterable["av.Packet[av.VideoStream]"], strict: bool = True
) -> Iterator[Stamped]:
    _configure(stream, strict)
    # Joined transport streams have a packet marked as damaged at each seam.
    has_seams, latest = stream.container.format.name == "mpegts", None
    repeats: deque[float] = deque()
    for packet in packets:
        if is_repeat(packet):
            repeats.append(stamp_of(packet) or 0.0)
            continue
        frames = packet.decode()
        if (packet.is_corrupt and not has_seams) or any(frame.is_corrupt for frame in frames):
            raise DamageError
        for frame in frames:
            # The decoder's threads hold frames back, so a repeat waits for its turn.
            while repeats and repeats[0] < (frame.time or 0.0):
                time = repeats.popleft()
                yield from [(latest, time)] if latest else []
            yield (latest := frame), frame.time
    yield from ((latest, time) for time in repeats if latest)


def _is_open_gop(stream: av.VideoStream, key: "av.Packet[av.VideoStream]") -> bool:
    """Whether this is an H.264 key frame whose successors may name frames from before it."""
    if stream.codec_context.name != "h264":
        return False
    content, header = bytes(key), stream.codec_context.extradata or b""
    if header[:1] != b"\1":
        return all(unit[0] & 31 != _IDR_SLICE for unit in content.split(b"\0\0\1")[1:] if unit)
    # In MP4 and Matroska, each unit comes after its length.
    width, at = 1 + (int.from_bytes(header[4:5]) & 3), 0
    while at + width < len(content):
        if content[at + width] & 31 == _IDR_SLICE:
            return False
        at += width + int.from_bytes(content[at : at + width])
    return True


def _checked(
    checker: av.VideoStream, packets: Iterable["av.Packet[av.VideoStream]"]
) -> Iterator["av.Packet[av.VideoStream]"]:
    """Passes the packets on, while a second, strict decoder looks for damage past the cut."""
    _configure(checker, strict=True)
    # With threads, the decoder never recovers from an error.
    checker.codec_context.thread_count = 1
    for index, packet in enumerate(packets):
        try:
            checker.codec_context.decode(packet)
        except av.FFmpegError:
            if index >= _AFTER_A_CUT:
                raise
        yield packet
