import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from dass import DassError, moments
from dass.files import write_atomically
from dass.metrics.spans import iou
from dass.moments import Config, Source
from dass.moments.finder import Finder
from dass.progress import Monitor
from dass.video import Extractor, extract
from testing.films import write_film
from tests.stack.conftest import snapshot
from tests.stack.test_identity import change_last_value
from tests.video.conftest import save_backbone

NAMES = ["background", "cut_tomato", "pour_milk", "$stir$"]
TINY = {"clips": 16, "dense": 4, "width": 16, "layers": 2, "dropout": 0, "learning_rate": 0.01}


def write_data(root, videos=14):
    """Three actions in a random order and place, so that only the features can tell."""
    random = np.random.default_rng(0)
    (root / "features").mkdir(parents=True)
    for number in range(videos):
        labels = random.permutation([0, 0, 0, 0, 0, 1, 2, 3]).repeat(8)
        np.save(
            root / f"features/v{number}.npy", np.eye(6)[labels] + random.normal(0, 0.05, (64, 6))
        )
        write_atomically(root / f"groundTruth/v{number}.txt", "\n".join(NAMES[n] for n in labels))
    for part, numbers in (("test", range(3)), ("train", range(3, videos))):
        write_atomically(root / f"splits/{part}.split1.bundle", "\n".join(f"v{n}" for n in numbers))
    return root


def true_span(data, name):
    frames = np.flatnonzero(np.array((data / "groundTruth/v0.txt").read_text().split()) == name)
    return frames[0], frames[-1] + 1


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for model in ("2d-tan", "s-2d-tan"):
        config = Config.preset(model=model, epochs=30, batch_size=4, **TINY)
        moments.train(data, root / model, config, device="cpu")
    return root


@pytest.mark.parametrize(("model", "score"), [("2d-tan", "R@1 IoU>0.5"), ("s-2d-tan", "mAP@0.5")])
def test_both_beat_the_baseline_and_eval_repeats_the_scores(dass, runs, model, score):
    results = json.loads((runs / model / "results.json").read_text())
    assert results["scores"][score] > 85 and results["baseline"][score] < 45
    assert (
        json.loads(dass("moments", "eval", runs / model, "--json").out)["scores"]
        == results["scores"]
    )
    assert ("templates" in dass("moments", "eval", runs / model).out) == (model == "2d-tan")


def test_find_prints_timed_spans_and_draws(dass, runs, data, tmp_path):
    command = "moments", "find", runs / "2d-tan", data / "features/v0.npy"
    result = dass(*command, "Pour the milk?", "--fps", 4, "--json", "--map", tmp_path / "a.png")
    best, *others = json.loads(result.out)
    assert iou([best["start_frame"], best["end_frame"]], true_span(data, "pour_milk")) > 0.6
    assert best["end_seconds"] == best["end_frame"] / 4 and len(others) == 4
    assert "does not know the words: the" in result.err
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "[b]$cut_$" in dass(*command, "[b]$cut_$", "--map", tmp_path / "b.png").out
    dass(*command, "juggle").assert_error("knows none of the words")
    dass(*command, "?").assert_error("1 to 200 words")
    dass(*command, "cut", "--map", tmp_path / "a.png").assert_error("already exists")


def test_detect_lists_one_action_or_all(dass, runs, data, tmp_path):
    command = "moments", "detect", runs / "s-2d-tan", data / "features/v0.npy", "--json"
    found = json.loads(dass(*command, "--top", 3, "--duration", 128).out)
    assert {each["label"] for each in found} == set(NAMES[1:])
    for each in found:
        assert (
            iou(
                [each["start_seconds"] / 2, each["end_seconds"] / 2], true_span(data, each["label"])
            )
            > 0.6
        )
    found = json.loads(dass(*command, "--action", "Cut tomato", "--map", tmp_path / "a.png").out)
    assert {each["label"] for each in found} == {"cut_tomato"}
    dass(*command, "--action", "juggle").assert_error("no class 'juggle'")


def test_other_actions_do_not_use_up_the_places_of_the_wanted_one(runs, data, monkeypatch):
    finder, path = moments.load(runs / "s-2d-tan"), data / "features/v0.npy"
    best = {name: finder.detect(path, name)[:1] for name in NAMES[1:]}
    assert all(best.values())
    monkeypatch.setattr("dass.moments.finder.MAX_DETECTIONS", 1)
    assert {name: [each.label for each in finder.detect(path, name)] for name in best} == {
        name: [name] for name in best
    }


def test_many_sentences_share_one_pass_over_the_video(runs, data):
    finder, passes = moments.load(runs / "2d-tan"), []
    finder.network.video.entrance.register_forward_hook(lambda _, x, y: passes.append(len(y)))
    sentences, path = ["cut tomato", "stir", "pour milk"], data / "features/v0.npy"
    together = finder.sentence_scores(path, sentences)
    assert passes == [1]
    alone = np.concatenate([finder.sentence_scores(path, [each]) for each in sentences])
    np.testing.assert_allclose(together, alone, atol=1e-5)


def test_the_wrong_kind_of_run_is_named_and_never_overwritten(dass, runs, data, tmp_path):
    video, before = data / "features/v0.npy", snapshot(runs)
    dass("moments", "find", runs / "s-2d-tan", video, "cut").assert_error("use dass moments detect")
    dass("moments", "detect", runs / "2d-tan", video).assert_error("use dass moments find")
    for command in (("eval",), ("train", data, "--overwrite", "--out")):
        dass(*command, runs / "2d-tan").assert_error("is a run of dass moments train")
    other = shutil.copytree(
        Path(__file__).parents[1] / "stack/stored_runs/format_3", tmp_path / "run"
    )
    dass("moments", "train", data, "--out", other, "--overwrite").assert_error(
        "is a run of dass train"
    )
    for option, cause in (
        ("clips=100", "power of two"),
        ("width=x", "width"),
        ("colour=1", "not one of the settings"),
    ):
        dass("moments", "train", data, "--out", runs / "new", "--option", option).assert_error(
            cause
        )
    assert snapshot(runs) == before


def test_a_training_video_cannot_be_tested_on(runs, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    write_atomically(copy / "splits/test.split1.bundle", "v0\nv5")
    with pytest.raises(DassError, match=r"v5\.npy: the run was trained on this video"):
        moments.evaluate_run(runs / "2d-tan", data=copy)


@pytest.mark.parametrize("model", ["2d-tan", "s-2d-tan"])
def test_a_stopped_run_resumes_to_the_same_weights(data, tmp_path, model):
    class Stopping(Monitor):
        def advanced(self, steps):
            if (tmp_path / "b/checkpoint.safetensors").exists():
                raise KeyboardInterrupt

    config = Config.preset(model=model, epochs=3, span_features="conv", **TINY | {"dropout": 0.2})
    moments.train(data, tmp_path / "a", config, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        moments.train(data, tmp_path / "b", config, device="cpu", monitor=Stopping())
    assert moments.load(tmp_path / "b").notes == ["Training stopped after 1 of 3 epochs."]
    with pytest.raises(DassError, match="cannot resume with seed 1"):
        moments.train(data, tmp_path / "b", replace(config, seed=1), resume=True)
    with pytest.raises(DassError, match="other training videos"):
        moments.train(write_data(tmp_path / "other", 9), tmp_path / "b", config, resume=True)
    with pytest.raises(DassError, match="cannot resume with"):
        moments.train(data, tmp_path / "b", Config.preset("charades"), resume=True)
    # What is left out comes from the run, not from today's defaults.
    moments.train(data, tmp_path / "b", Config.preset(epochs=3), device="cpu", resume=True)
    states = (moments.load(tmp_path / name).network.state_dict() for name in "ab")
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_run_knows_its_videos_by_all_their_features(tmp_path):
    data, run = write_data(tmp_path / "data", 5), tmp_path / "run"
    shutil.rmtree(data / "splits")
    for number in range(5):
        np.save(path := data / f"features/v{number}.npy", np.load(path).repeat(2, 0))
        labels = data / f"groundTruth/v{number}.txt"
        labels.write_text("\n".join(np.repeat(labels.read_text().split(), 2)))
    config = Config.preset(epochs=1, **TINY)
    assert moments.train(data, run, config).folds == "by video"
    # As 0.5.0 stored it.
    (run / "run.json").write_text(re.sub(r':\w{16}"', '"', (run / "run.json").read_text()))
    trained = min(moments.load(run).record.training_videos)
    for folder, ending in (("features", "npy"), ("groundTruth", "txt")):
        shutil.copy(data / f"{folder}/{trained}.{ending}", data / f"{folder}/copy.{ending}")
    assert "labelled later" in " ".join(moments.train(data, run, config, resume=True).notes)
    (data / "splits/test.split9.bundle").write_text("copy")
    with pytest.raises(DassError, match="the run was trained on this video"):
        moments.evaluate_run(run, split=9)
    change_last_value(data / f"features/{trained}.npy")
    (data / "splits/train.split1.bundle").write_text(
        "\n".join(moments.load(run).record.training_videos)
    )
    with pytest.raises(DassError, match="other training videos"):
        moments.train(data, run, config, resume=True)


def sentence_files(root):
    for name, numbers in (("train", (0, 1)), ("test", (2,))):
        write_atomically(
            root / f"{name}.txt",
            "".join(f"v{n} 0.5 1##pour milk\nv{n} 1 2##cut\n" for n in numbers),
        )
    return "--train-sentences", root / "train.txt", "--test-sentences", root / "test.txt"


def test_glove_vectors_stay_frozen_and_are_kept_in_the_run(dass, data, tmp_path):
    write_atomically(glove := tmp_path / "glove.txt", "milk 1 2\njuice 1 3\ncut -1 0\n")
    flags = (
        *sentence_files(tmp_path),
        "--fps",
        4,
        "--glove",
        glove,
        "--layout",
        "frames-first",
        "--epochs",
        2,
    )
    assert dass("moments", "train", data, "--out", tmp_path / "run", *flags).code == 0
    glove.unlink()
    resumed = dass("moments", "train", data, "--out", tmp_path / "run", "--resume", "--epochs", 3)
    assert resumed.code == 0 and "Last epoch (3)" in resumed.out
    finder = moments.load(tmp_path / "run")
    assert finder.network.text.words.weight.tolist() == [[0, 0], [1, 2], [1, 3], [-1, 0]]
    assert len(finder.find(data / "features/v0.npy", "juice")) == 5


def test_a_pretrained_encoder_is_pinned(data, tmp_path):
    import transformers

    def save(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(
            folder
        )

    folder, words = (
        tmp_path / "encoder",
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cut", "pour"],
    )
    save(0)
    (folder / "vocab.txt").write_text("\n".join(words))
    moments.train(data, tmp_path / "run", Config.preset(text_encoder=str(folder), epochs=1, **TINY))
    cut, pour = moments.load(tmp_path / "run").sentence_scores(
        data / "features/v0.npy", ["cut", "pour"]
    )
    assert not np.allclose(cut, pour)
    save(1)
    with pytest.raises(DassError, match="its weights differ from those that the run"):
        moments.load(tmp_path / "run")


def test_a_video_is_searched_through_the_runs_extractor(dass, tmp_path):
    random = np.random.default_rng(0)
    for number in range(3):
        write_film(
            tmp_path / f"videos/v{number}.mp4",
            list(random.integers(255, size=(20, 16, 16, 3), dtype=np.uint8)),
            fps=10,
        )
    extract(
        tmp_path / "videos", tmp_path, Extractor(str(save_backbone(tmp_path / "backbone"))), fps=5
    )
    _, train, _, test = sentence_files(tmp_path)
    moments.train(
        Source(str(tmp_path), 1, str(train), str(test)),
        tmp_path / "run",
        Config.preset(epochs=1, **TINY),
    )
    first, second = (
        json.loads(dass("moments", "find", tmp_path / "run", tmp_path / name, "cut", "--json").out)
        for name in ("videos/v2.mp4", "features/v2.npy")
    )
    assert first == second
    for each in first:
        assert each["end_frame"] / 10 == pytest.approx(each["end_seconds"], abs=0.2)


@pytest.mark.parametrize("model", ["2d-tan", "s-2d-tan"])
def test_a_stored_run_opens_whole(model):
    """Never regenerate one: add a folder for each new format."""
    folder, x = (
        Path(__file__).with_name("stored") / f"{model}_format_1",
        np.sin(np.arange(60.0)).reshape(6, 10),
    )
    finder = moments.load(folder)
    found = finder.find(x, "cut tomato") if model == "2d-tan" else finder.detect(x)
    expected = json.loads((folder / "expected.json").read_text())
    assert [list(each[:3]) for each in found] == [each[:3] for each in expected]
    assert [each.score for each in found] == pytest.approx(
        [each[-1] for each in expected], rel=1e-3
    )


@pytest.mark.parametrize(
    ("model", "words"), [("2d-tan", ["find", "cut"]), ("s-2d-tan", ["detect"])]
)
def test_a_map_costs_no_second_pass(dass, runs, data, tmp_path, model, words):
    command = "moments", words[0], runs / model, data / "features/v0.npy", *words[1:]
    with mock.patch.object(Finder, "_bins", autospec=True, side_effect=Finder._bins) as passes:
        assert dass(*command, "--map", tmp_path / "a.png").code == 0
    assert passes.call_count == 1 and (tmp_path / "a.png").exists()
