"""The colours of classes and the fonts of names, in pictures and in rendered videos."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.image import imread

from dass.files import write_atomically
from dass.report import fonts
from dass.report.colours import class_colours, class_levels
from dass.report.figures import write_score_map
from dass.report.predictions import TimedSegment, write_segments
from dass.report.timeline import write_timeline
from dass.video import render, rendering
from dass.video.decoding import read_pictures
from testing.films import numbered, write_film

CLASSES = ["walk", "groom", "rear"]
WALK = class_levels(CLASSES)["walk"]


def main_colour(path):
    pixels = np.rint(255 * imread(path)[..., :3]).astype(int) @ [2**16, 2**8, 1]
    return tuple(int(np.bincount(pixels[pixels < 2**24 - 1]).argmax()).to_bytes(3))


@pytest.mark.parametrize("count", [3, 30])
def test_a_colour_depends_only_on_the_set_of_classes(count):
    names = [f"c{n}" for n in range(count)]
    colours = class_colours(names)
    assert len(set(colours.values())) == count
    assert class_colours(["unlabelled", *names[::-1], "Background"], names) == colours
    shown = class_colours(names, ["a stranger", "C2"])
    assert shown["C2"] == colours["c2"] and shown["a stranger"] not in colours.values()


@pytest.mark.parametrize("source", ["mapping", "labels", "predictions"])
def test_a_class_keeps_its_colour_where_the_others_do_not_occur(dass, tmp_path, source):
    labels = tmp_path / ("out" if source == "predictions" else "labels") / "a.csv"
    for name, label in zip("abc", CLASSES[: 1 if source == "mapping" else 3], strict=False):
        segments = [TimedSegment(label, 0, 2, None, None, 1.0)]
        write_segments(labels.with_stem(name), "csv", segments, name, None)
    if source == "mapping":
        write_atomically(tmp_path / "mapping.txt", "0 walk\n1 groom\n2 rear\n")
    assert dass("score", labels, labels, "--timeline", tmp_path / "a.png").code == 0
    assert main_colour(tmp_path / "a.png") == WALK
    render(labels, write_film(tmp_path / "a.mp4", numbered(2)), tmp_path / "out.mp4")
    np.testing.assert_allclose(next(read_pictures(tmp_path / "out.mp4"))[-12, 300], WALK, atol=8)


@pytest.fixture
def system_fonts(monkeypatch):
    """The paths of the system's fonts: none, until the test adds some."""
    paths = []
    monkeypatch.setattr(fonts, "_system_paths", lambda: paths)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    yield paths
    fonts._fonts_for.cache_clear()
    rendering.lettering.cache_clear()


def write_font(path, characters):
    """Each character is a filled square."""
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    for corner in ((0, 900), (1000, 900), (1000, 0)):
        pen.lineTo(corner)
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "square"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.mark.filterwarnings("error")
def test_names_are_drawn_in_the_systems_fonts(tmp_path, system_fonts, caplog):
    (tmp_path / "broken.ttf").write_text("no font")
    system_fonts.append(str(tmp_path / "broken.ttf"))
    system_fonts += [
        write_font(tmp_path / f"{n}.ttf", c) for n, c in (("Han", "歩"), ("Kana", "く"))
    ]
    parts = [(text, font.family) for text, font in fonts.in_fonts("é 歩く")]
    assert parts == [("é ", "DejaVu Sans"), ("歩", "Han"), ("く", "Kana")]
    assert (np.asarray(rendering.lettering("歩く", 20))[4:19, :39] == 255).all()
    # matplotlib warns of each glyph that it lacks.
    write_timeline(tmp_path / "a.png", {"prediction": {"歩": ["é 歩く"]}}, title="く")
    spans, scores = np.array([[0, 1]]), np.ones(1)
    write_score_map(tmp_path / "b.png", spans, scores, np.arange(2.0), "s", "歩く")
    assert not caplog.records


def test_without_a_font_names_are_drawn_as_code_points(tmp_path, system_fonts):
    with pytest.warns(UserWarning) as caught:
        write_timeline(tmp_path / "a.png", {"prediction": {"v": ["a歩"]}})
        drawn = rendering.lettering("a歩", 20)
    assert all("install a font" in str(warning.message) for warning in caught)
    write_timeline(tmp_path / "b.png", {"prediction": {"v": ["a[6B69]"]}})
    np.testing.assert_array_equal(imread(tmp_path / "a.png"), imread(tmp_path / "b.png"))
    assert drawn == rendering.lettering("a[6B69]", 20)
