"""A prediction as a BORIS project, which BORIS opens or imports observations from."""

import json
from datetime import datetime
from pathlib import Path

from dass.data.readers.lines import loosen
from dass.metrics.labelling import Labelling, stretches

_PLAYERS = 8


def as_boris_project(labels: Labelling, video: str, background: str, media: Path | None) -> str:
    """One observation, with a state event for each bout. Each start notes its confidence."""
    assert labels.probabilities is not None
    times, events = (labels.edges - labels.edges[0]).round(3).tolist(), []
    names = [name for name in labels.classes if loosen(name) != loosen(background)]
    for name in names:
        chances = labels.probabilities
        chances = chances[:, labels.classes.index(name)] if chances.ndim == 2 else chances
        for start, end in stretches(labels.track(name) == 1).tolist():
            if times[start] < times[end]:
                events.append(
                    [times[start], "", name, "", f"confidence {chances[start:end].mean():.2f}"]
                )
                events.append([times[end], "", name, "", ""])
    # BORIS looks for a file of this name beside the project, and can be given another.
    file, now = (
        str(media.resolve()) if media else f"{video}.mp4",
        f"{datetime.now():%Y-%m-%dT%H:%M:%S}",
    )
    facts = {"length": times[-1], "fps": round(len(labels) / max(times[-1], 1e-3), 3)}
    facts |= {"hasVideo": True, "hasAudio": False}
    observation = {
        "file": {str(player + 1): [file] * (player == 0) for player in range(_PLAYERS)},
        "type": "MEDIA",
        "date": now,
        "description": "Labelled by a model, with dass predict",
        "time offset": 0.0,
        "events": sorted(events, key=lambda event: event[0]),
        "observation time interval": [0, 0],
        "independent_variables": {},
        "visualize_spectrogram": False,
        "visualize_waveform": False,
        "close_behaviors_between_videos": False,
        "media_info": {key: {file: value} for key, value in facts.items()} | {"offset": {"1": 0.0}},
    }
    blank = dict.fromkeys(
        ("key", "description", "category", "modifiers", "excluded", "coding map"), ""
    )
    project = {
        "time_format": "hh:mm:ss",
        "project_date": now,
        "project_name": video,
        "project_description": "",
        "project_format_version": "7.0",
        "subjects_conf": {},
        "behaviors_conf": {
            str(number): {"type": "State event", "code": name} | blank
            for number, name in enumerate(names)
        },
        "observations": {video: observation},
        "behavioral_categories": [],
        "independent_variables": {},
        "coding_map": {},
        "behaviors_coding_map": [],
        "converters": {},
    }
    # In ASCII, because BORIS reads the file in the system's own encoding.
    return json.dumps(project)
