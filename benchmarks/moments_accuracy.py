"""Trains the runs behind the scores of docs/moments.md, and writes those tables. It resumes."""

import argparse
from pathlib import Path

from benchmarks import docs
from dass import moments

_SETS = {"GTEA": "gtea_spatialcnn_split1", "50 Salads": "50salads_mid_spatialcnn_split1"}
_CLIPS = {"2d-tan": 64, "s-2d-tan": 128}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--out", type=Path, default=Path("build/moments"))
    arguments = parser.parse_args()
    for model, clips in _CLIPS.items():
        rows, config = [], moments.Config.preset(model=model, clips=clips)
        for title, name in _SETS.items():
            found = moments.train(
                arguments.data / name, arguments.out / name / model, config, resume=True
            )
            for way, scores in ((f"`{model}`", found.scores), ("Baseline", found.baseline)):
                rows.append([title, way, *(f"{value:.1f}" for value in scores.values())])
        print(*(table := docs.table(["Data", "Model", *found.scores], rows)), sep="\n")
        docs.fill("moments.md", {model: table})
