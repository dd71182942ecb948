"""Finds the videos that must stay on one side of a split: a subject's, and copies of one video."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dass.data.options import BY_VIDEO
from dass.data.splits import Fold, read_groups
from dass.errors import DassError, some

BY_SUBJECT, SUPPLIED = "subject", "supplied"
ASK_FOR_GROUPS = (
    f"pass --group-by with a pattern or a table of the subjects, or --group-by {BY_VIDEO} to let "
    "a subject be in both training and test"
)
_WORDS = (
    "subject|subj|sub|sbj|user|participant|person|patient|volunteer|individual|actor|performer|"
    "speaker|signer|surgeon|worker|operator|driver|athlete|player|child|infant|baby|animal|mouse|"
    "rat|monkey|bird|fish|fly|worm|dog|cow|pig|horse|sheep"
)
# The clearest kind comes first. Each pattern gives a word and the subject's number or code.
_PATTERNS = [
    re.compile(
        rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))((?i:{_WORDS}))(?i:[-_ ]?id)?[-_ #]?"
        r"([A-Z]{0,3}\d+|[a-z]\d+|[A-Z](?![A-Za-z\d]))"
    ),
    re.compile(r"(?<![A-Za-z\d])(sub)-([A-Za-z\d]+)"),  # BIDS
    re.compile(r"^(rgb)-(\d\d)-[12]$"),  # 50 Salads
    re.compile(r"^(?:Suturing|Knot_Tying|Needle_Passing)_()([B-I])\d{3}"),  # JIGSAWS
    re.compile(r"(?<![A-Za-z])([SPsp])(\d+)"),
]


def subjects_in_names(videos: Sequence[str]) -> dict[str, str] | None:
    """Returns each video's subject, or None if the names carry none. Unclear names are refused."""
    words, bids, *others = ({v: _found(pattern, v) for v in videos} for pattern in _PATTERNS)
    kinds = ({v: bids[v] or words[v] for v in videos}, *others)
    found = next((kind for kind in kinds if any(kind.values())), None)
    if found is None:
        return None
    odd = next((video for video, own in found.items() if len(own) != 1), None)
    if odd is None:
        return {video: own[0] for video, own in found.items()}
    ((commonest, count),) = Counter(each for own in found.values() for each in own).most_common(1)
    if count == 1:
        return None
    cause = f"could mean {' or '.join(found[odd])}" if found[odd] else "has none"
    raise DassError(f"the names carry subjects such as {commonest}, but {odd!r} {cause}")


def _found(pattern: re.Pattern[str], name: str) -> list[str]:
    """The subjects in a name, without letter case or leading zeros."""
    found = (word + (code.lstrip("0") or "0") for word, code in pattern.findall(name))
    return sorted({subject.casefold() for subject in found})


def choose_groups(
    root: Path, group_by: str | None, videos: Sequence[str], *, asks: bool = True
) -> tuple[str, dict[str, str]]:
    """Returns what new folds are made by, and each video's group.

    Without `asks`, names that are unclear or have one subject give folds by video.
    """
    if group_by is not None:
        return BY_VIDEO if group_by == BY_VIDEO else BY_SUBJECT, read_groups(group_by, videos)
    try:
        subjects = subjects_in_names(videos)
        if subjects and len(videos) > 1 and len(set(subjects.values())) == 1:
            raise DassError(f"every video's name has the one subject {subjects[videos[0]]}")
    except DassError as error:
        if asks:
            raise DassError(f"{root}: {error}; {ASK_FOR_GROUPS}") from error
        subjects = None
    return (BY_SUBJECT, subjects) if subjects else (BY_VIDEO, read_groups(None, videos))


def describe_folds(by: str, folds: Iterable[Fold], videos: Sequence[str]) -> str:
    """Says how the folds were made, and whether the names show a subject on both sides."""
    text = by if by == SUPPLIED else f"by {by}"
    with suppress(DassError):
        subjects = (by != BY_SUBJECT and subjects_in_names(videos)) or {}
        for train, test in folds if subjects else ():
            if {subjects[video] for video in train} & {subjects[video] for video in test}:
                return f"{text}, WITH SUBJECTS IN BOTH TRAINING AND TEST"
    return text


def with_copies(groups: Mapping[str, str], digests: Mapping[str, str]) -> dict[str, str]:
    """Joins the groups that hold copies of one recording."""
    joined, first = dict(groups), dict[str, str]()
    for video in groups:
        original = first.setdefault(digests[video], video) if video in digests else video
        if (old := joined[video]) != (new := joined[original]):
            joined = {name: new if group == old else group for name, group in joined.items()}
    return joined


def check_copies(fold: Fold, digests: Mapping[str, str], where: object) -> None:
    """Refuses a recording that is in both lists under two names."""
    trained = {digests[video]: video for video in reversed(fold.train) if video in digests}
    copies = [
        f"{video} is the same recording as the training video {other}"
        for video in fold.test
        if (other := trained.get(digests.get(video, ""))) and video not in fold.train
    ]
    if copies:
        raise DassError(f"{where}: {some(copies, 3)}; keep copies on one side of the split")
