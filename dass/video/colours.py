"""Converts decoded frames to RGB as a player does: upright, with square pixels, in SDR BT.709."""

import functools
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)
from numpy.typing import NDArray

from dass.data.origins import OLD_COLOURS
from dass.data.video_files import MAX_PIXELS
from dass.errors import DassError

# (height, width, RGB)
Picture = NDArray[np.uint8]

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_UNTAGGED = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED
# With FFmpeg's default flags, a scaled frame comes out one grey level darker.
_SCALING = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# In cd/m²: HDR's diffuse white, and the peaks of PQ and of HLG's reference display.
_WHITE, _PQ_PEAK, _HLG_PEAK = 203, 10_000, 1000
# From linear light in other primaries to BT.709. HDR without a tag has those of BT.2020.
_FROM_2020 = ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188))
_FROM_P3 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982))
_GAMUTS: dict[int, object] = {ColorPrimaries.BT709: np.eye(3), ColorPrimaries.SMPTE432: _FROM_P3}
_LUMINANCE = ((0.2627, 0.6780, 0.0593),)


def check_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DassError(f"{path}: has frames past the limit of 8192 × 8192")


def depends_on_version(frame: av.VideoFrame) -> bool:
    """Whether the versions of the colour conversion differ for this frame."""
    return frame.color_trc in _HDR or _is_untagged_hd(frame)


def _is_untagged_hd(frame: av.VideoFrame) -> bool:
    """mpv's rule: a frame that is larger than SD and names no matrix has that of BT.709."""
    if frame.colorspace != _UNTAGGED or (frame.width < 1280 and frame.height <= 576):
        return False
    return not frame.format.is_rgb and len(frame.format.components) > 2


class Converter:
    """Converts frames to RGB, with the size and rotation of the first frame."""

    def __init__(self, path: Path, first: av.VideoFrame, aspect: float, version: int) -> None:
        self.path, self.version, self.reformatter = path, version, VideoReformatter()
        self.width, self.height = max(1, round(first.width * aspect)), first.height
        check_size(path, self.width, self.height)
        matrix = first.side_data.get("DISPLAYMATRIX")
        # The point (x, y) is shown at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        self.transposed = abs(b) > abs(a)
        self.steps = [-1 if v < 0 else 1 for v in ((b, c) if self.transposed else (d, a))]

    def __call__(self, frame: av.VideoFrame) -> Picture:
        try:
            picture = self._rgb(frame)
        except av.FFmpegError as error:
            raise DassError(f"{self.path}: its pixel format cannot be converted to RGB") from error
        picture = picture.swapaxes(0, 1) if self.transposed else picture
        return np.ascontiguousarray(picture[:: self.steps[0], :: self.steps[1]], np.uint8)

    def _rgb(self, frame: av.VideoFrame) -> NDArray[np.generic]:
        scales = (frame.width, frame.height) != (self.width, self.height)
        convert = functools.partial(
            self.reformatter.reformat,
            frame,
            self.width,
            self.height,
            interpolation=_SCALING if scales else None,
            threads=1,
        )
        is_hdr = frame.color_trc in _HDR
        if is_hdr and self.version == OLD_COLOURS:
            # FFmpeg clips everything above diffuse white.
            primaries = ColorPrimaries.BT709
            rgb = convert("rgb24", dst_color_trc=ColorTrc.BT709, dst_color_primaries=primaries)
        elif is_hdr:
            matrix = Colorspace.BT2020 if frame.colorspace == _UNTAGGED else None
            levels = convert("rgb48le", src_colorspace=matrix).to_ndarray()
            return _tone_mapped(levels, frame.color_trc, frame.color_primaries)
        else:
            is_709 = self.version != OLD_COLOURS and _is_untagged_hd(frame)
            rgb = convert("rgb24", src_colorspace=Colorspace.ITU709 if is_709 else None)
        return rgb.to_ndarray()


def _tone_mapped(levels: NDArray[np.generic], curve: int, primaries: int) -> Picture:
    """Turns 16-bit PQ or HLG into 8-bit BT.709."""
    gamut = np.array(_GAMUTS.get(primaries, _FROM_2020), np.float32)
    picture = np.empty(levels.shape, np.uint8)
    # A strip stays in the processor's cache through all steps.
    for top in range(0, len(levels), 16):
        light = _light_table(curve).take(levels[top : top + 16].astype(np.intp))
        if curve == ColorTrc.ARIB_STD_B67:
            # HLG holds the scene's light, and its display applies a gamma of 1.2 to luminance.
            gain = cv2.transform(light, np.array(_LUMINANCE)) ** 0.2 * (_HLG_PEAK / _WHITE)
            light *= cv2.merge([gain] * 3)
        picture[top : top + 16] = _tone_table().take(
            cv2.transform(light, gamut).view(np.uint32) >> 16
        )
    return picture


@functools.cache
def _light_table(curve: int) -> NDArray[np.float32]:
    """The linear light of each 16-bit level, by BT.2100. For PQ, diffuse white is 1."""
    signal = np.linspace(0, 1, 2**16)
    if curve == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (16384 / 2610) * _PQ_PEAK / _WHITE
    else:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    return light.astype(np.float32)


@functools.cache
def _tone_table() -> Picture:
    """The 8-bit level of linear light, looked up by the upper 16 bits of its float32."""
    light = (np.arange(2**16, dtype=np.uint32) << 16 | 2**15).view(np.float32)
    light = np.where(np.isfinite(light), light, 0).clip(0)
    # Light up to half of diffuse white is kept. Above it, a smooth shoulder rises towards 1.
    shown = np.where(light < 0.5, light, 1 - 0.25 / light.clip(0.5))
    return np.asarray(np.rint(255 * shown ** (1 / 2.4)), np.uint8)
