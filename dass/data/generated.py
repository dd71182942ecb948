"""The record of splits that DASS made. Only such splits, unedited, ever get more videos."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import filelock

from dass.data import splits
from dass.data.classes import class_order, mapping_text, read_mapping
from dass.data.options import BY_VIDEO
from dass.data.splits import Fold
from dass.data.subjects import choose_groups
from dass.errors import DassError
from dass.files import read_text, write_atomically

MARKER, _FORMAT_VERSION = "generated.json", 1
# Lists without a marker count as generated only if chance would match them less often than this.
_CHANCE = 1e-3


@dataclass(frozen=True)
class Generated:
    by: str  # "video" or "subject"
    group_by: str | None  # what gave the subjects; None for the videos' names
    groups: dict[str, str]
    tests: list[list[str]]  # each split's test videos. It trains on all the others
    classes: list[str] | None = None  # the mapping, if DASS made that too
    # The videos that were placed later, in order, each with the classes that it brought.
    additions: dict[str, list[str]] = field(default_factory=dict)
    # Whether the lists and the mapping may lag behind this record, since they are being written.
    is_writing: bool = False

    def folds(self, without: frozenset[str] = frozenset()) -> dict[int, Fold]:
        videos = set(self.groups) - without
        return {
            number: Fold(sorted(videos - set(test)), sorted(videos & set(test)))
            for number, test in enumerate(self.tests, start=1)
        }

    def with_videos(self, groups: Mapping[str, str]) -> "Generated":
        """Puts each new video in its group's fold, or else in the smallest. No video moves."""
        tests = [list(test) for test in self.tests]
        homes = {groups[video]: test for test in tests for video in test}
        for video in sorted(groups.keys() - self.groups.keys()):
            homes.setdefault(groups[video], min(tests, key=len)).append(video)
        return replace(self, tests=[sorted(test) for test in tests])

    def text(self) -> str:
        content = {"format_version": _FORMAT_VERSION, **asdict(self)}
        return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def read_generated(root: Path, group_by: str | None = None) -> Generated | None:
    """Returns None for splits that were supplied or edited, or whose origin is not certain."""
    path = root / "splits" / MARKER

    def marker() -> str | None:
        return read_text(path) if path.exists() else None

    with suppress(ValueError, TypeError, KeyError, AttributeError):
        # Another process may be adding videos. It changes the marker before and after the lists.
        while True:
            text, lists = marker(), splits.stored_lists(root)
            if text == marker():
                break
        if text is None:
            return _recognised(root, lists, group_by)
        content = json.loads(text)
        if content.pop("format_version") == _FORMAT_VERSION:
            made = Generated(**content)
            return made if made.is_writing or splits.list_texts(made.folds()) == lists else None
    return None


def _recognised(root: Path, lists: dict[str, str], group_by: str | None) -> Generated | None:
    """Release 0.5.0 wrote no marker, but dealing the same videos again gives its very files."""
    numbers = splits.listed_splits(root)
    tests = [[name for name, _ in splits.read_list(root, "test", k)] for k in numbers]
    videos = sorted({video for test in tests for video in test})
    for rule in dict.fromkeys([group_by, None, BY_VIDEO]) if numbers[1:] else ():
        by, groups = choose_groups(root, rule, videos, asks=False)
        made = Generated(by, rule, groups, splits.deal(groups, len(numbers)))
        sizes = [len({groups[video] for video in test}) for test in made.tests]
        ways = math.factorial(sum(sizes)) // math.prod(map(math.factorial, sizes))
        if ways > 1 / _CHANCE and splits.list_texts(made.folds()) == lists:
            mapping = root / "mapping.txt"
            names = sorted(read_mapping(mapping).names, key=class_order) if mapping.exists() else []
            is_own = names and read_text(mapping) == mapping_text(names)
            return replace(made, classes=names if is_own else None)
    return None


def extend_splits(root: Path, made: Generated) -> None:
    """Rewrites the lists and any mapping. If it is interrupted, the marker has what they lack."""
    marker = root / "splits" / MARKER
    write_atomically(marker, replace(made, is_writing=True).text())
    if made.classes and any(made.additions.values()):
        write_atomically(root / "mapping.txt", mapping_text(made.classes))
    for name, text in splits.list_texts(made.folds()).items():
        write_atomically(root / "splits" / name, text)
    write_atomically(marker, replace(made, is_writing=False).text())


@contextmanager
def writing(root: Path) -> Iterator[None]:
    """Waits until no other process is writing the data set's mapping or splits."""
    try:
        lock = filelock.FileLock(root / ".splits.lock").acquire()
    except OSError as error:
        raise DassError(
            f"{root}: its mapping and splits cannot be written: {error.strerror}"
        ) from error
    with lock:
        yield
