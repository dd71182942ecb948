"""A data set's splits: read from its lists, made anew, or extended with new videos."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dass.data import splits, subjects
from dass.data.classes import ClassNames, read_mapping, write_mapping
from dass.data.folder import DataFolder, Problems
from dass.data.generated import MARKER, Generated, extend_splits, read_generated, writing
from dass.data.options import ALL, BY_TIME, BY_VIDEO, SplitName
from dass.data.splits import Fold
from dass.data.videos import part_name
from dass.errors import DassError, some
from dass.files import names_a_table


class Division:
    """Divides the videos by their names at first. `settle` then takes their content into account.

    The arguments are those of `DataSet`.

    Attributes:
        folds: The names of the training and test videos, by split number.
        numbers: The numbers of all the splits, including those that were not read.
        groups: Each video's group, which a split or a hold-out keeps whole.
        is_new: Whether the folder has no splits yet.
        made: The splits, if DASS made them.
        new: The videos that are being added to stored splits.
        late: The videos that `additions` leaves out.
        parts: The number of parts that each recording is cut into, or 0 if they stay whole.
    """

    def __init__(
        self,
        root: Path,
        folder: DataFolder,
        problems: Problems,
        numbers: Sequence[SplitName] | None,
        test_only: bool,
        whole: bool,
        additions: Collection[str] | None,
    ) -> None:
        self.root, self.folder, self.problems, self.options = root, folder, problems, folder.options
        self._test_only, self._where = test_only, root / "splits"
        self._asked = [number for number in numbers or () if number != ALL]
        self._takes_all = ALL in (numbers or ())
        self.is_new, self.numbers = not any(self._where.glob("*")), splits.listed_splits(root)
        is_alone = self.is_new and len(folder.videos) == 1 and not (whole or test_only)
        in_time = self.options.group_by == BY_TIME or (is_alone and not self.options.group_by)
        self.parts = (self.options.folds or splits.DEFAULT_FOLDS) if in_time else 0
        self._stored = (
            None if self.is_new or in_time else read_generated(root, self.options.group_by)
        )
        self.folds: dict[SplitName, Fold] = {}
        self.groups = splits.read_groups(None, folder.videos)
        self.made: Generated | None = None
        self.new: list[str] = []
        self.late: list[str] = []
        self._warning = ""
        for name in folder.without_features if self.is_new else ():
            with problems.catch():
                folder.features.find(name, str(folder.labels.paths[name][0]))
        with problems.catch():
            self.groups = splits.read_groups(
                None if in_time else self.options.group_by, folder.videos
            )
        if in_time:
            self._cut_in_time()
        elif self.is_new and (whole or self._takes_all):
            self.folds = dict.fromkeys(numbers or [1], self._undivided(folder.videos))
            if self._takes_all and self.options.group_by is None:
                _, self.groups = subjects.choose_groups(root, None, folder.videos, asks=False)
        elif self.is_new:
            with problems.catch():
                by, self.groups = subjects.choose_groups(
                    root, self.options.group_by, folder.videos, asks=not test_only
                )
                self.made = Generated(by, self._rule(), self.groups, [])
                self._deal(self.made)
        elif self._takes_all:
            # Generated splits take in new videos and classes now too. Supplied ones play no part.
            if self._stored and not test_only:
                self._read(additions)
            videos = [video for video in folder.videos if video not in self.late]
            self.folds = {ALL: self._undivided(videos)}
        else:
            self._read(additions)

    def _undivided(self, videos: list[str]) -> Fold:
        return Fold([], videos) if self._test_only else Fold(videos, [])

    def _cut_in_time(self) -> None:
        """Split k tests on the kth part of each recording. No list is stored."""
        self.is_new, self.numbers = False, list(range(1, self.parts + 1))
        if missing := set(self._asked) - set(self.numbers):
            raise DassError(
                f"{self.root}: is cut into {self.parts} parts, so there is no split {min(missing)}"
            )
        places = {part_name(v, k, self.parts): k for v in self.folder.videos for k in self.numbers}
        self.groups = splits.read_groups(None, list(places))
        if self._takes_all:
            self.folds[ALL] = self._undivided(list(places))
        for number in () if self._takes_all else self._asked or self.numbers:
            train = [] if self._test_only else [part for part, k in places.items() if k != number]
            self.folds[number] = Fold(train, [part for part, k in places.items() if k == number])

    @property
    def additions(self) -> list[str]:
        """The videos in use that were placed after the splits were made."""
        placed = self.made.additions if self.made else {}
        return [video for video in placed if video not in self.late]

    def describe(self) -> str:
        """How the folds were made: "supplied", "by video", "by subject" or "by time"."""
        if self._takes_all or self.parts:
            return "none" if self._takes_all else "by time, within each recording"
        by = self.made.by if self.made else subjects.SUPPLIED
        folds = self.made.folds() if self.made else self.folds
        return subjects.describe_folds(by, folds.values(), self.folder.videos) + self._warning

    def classes_in_use(self, mapping: ClassNames) -> ClassNames:
        """The mapping without the classes that only the `late` videos brought."""
        if not (made := self.made):
            return mapping
        names = (made.is_writing and made.classes) or mapping.names
        late = {name for video in self.late for name in made.additions.get(video, ())}
        source = f"{mapping.source} as the run began with it" if late else mapping.source
        return ClassNames([name for name in names if name not in late], source)

    def settle(self, digests: Mapping[str, str], brought: Mapping[str, list[str]]) -> list[str]:
        """Keeps copies of a recording together, or refuses them. Returns notes for the user.

        Args:
            digests: Each video's digest.
            brought: The classes that each of the `new` videos adds to the mapping.
        """
        if self.parts:
            return []
        has_all = self.problems.collect or len(digests) == len(self.groups)
        if has_all and len(set(digests.values())) == 1 < len(digests):
            # Such a data set is a trial of the file formats, and its scores say so.
            digests, self._warning = {}, ", OF COPIES OF ONE RECORDING"
        own, self.groups = self.groups, subjects.with_copies(self.groups, digests)
        folds = dict(self.folds)
        if self.made and self.is_new:
            with self.problems.catch():
                self._deal(self.made)
        elif self._stored and self.new:
            stored, added = self._stored, {video: brought.get(video, []) for video in self.new}
            classes = stored.classes and [*stored.classes, *sum(added.values(), [])]  # noqa: RUF017
            made = replace(stored.with_videos(self.groups), groups=own, classes=classes)
            self._use(replace(made, additions=stored.additions | added))
        if self._takes_all:
            self.folds = folds
        for number in [] if self._takes_all else self.folds.keys() & (self._asked or self.folds):
            with self.problems.catch():
                where = splits.list_path(self.root, "test", number)
                subjects.check_copies(self.folds[number], digests, where)
        note = "These videos were labelled later, so only a new training or --overwrite uses them"
        return [f"{note}: {some(self.late)}."] if self.late else []

    def save(self, classes: list[str], makes_mapping: bool) -> list[str]:
        """Writes what was made, unless another process has just written the same."""
        made, mapping, written = self.made, self.root / "mapping.txt", []
        changes = made and (self.is_new or self.new or made.is_writing)
        if not (changes or makes_mapping):
            return []
        raced = DassError(
            f"{self.root}: another command has just written other splits or classes; repeat this "
            "one to use them"
        )
        with writing(self.root):
            if makes_mapping and not mapping.exists():
                write_mapping(mapping, classes)
                written.append(f"Wrote {mapping}, with {len(classes)} classes.")
            elif makes_mapping and read_mapping(mapping).names != classes:
                raise raced
            if made and changes:
                is_own = makes_mapping or made.classes == classes or made.is_writing
                own = classes if makes_mapping else made.classes if is_own else None
                made, now = replace(made, classes=own), read_generated(self.root, made.group_by)
                if not any(self._where.glob("*")):
                    splits.write_folds(self.root, made.folds(), {MARKER: made.text()})
                    written.append(
                        f"Wrote {self._where}: {len(made.tests)} folds {self.describe()}."
                    )
                elif now and now.tests == made.tests:
                    if now.is_writing:
                        extend_splits(self.root, now)
                elif now and self._stored and now.tests == self._stored.tests:
                    extend_splits(self.root, made)
                    written += self.describe_additions("Added")
                else:
                    raise raced
        self.is_new, self.new = False, []
        return written

    def describe_additions(self, verb: str) -> list[str]:
        added = self.made.additions if self.made else {}
        classes = [name for video in self.new for name in added.get(video, ())]
        lists = ((f"videos to {self._where}", self.new), ("classes to mapping.txt", classes))
        return [f"{verb} these {what}: {some(names)}." for what, names in lists if names]

    def _rule(self) -> str | None:
        """--group-by as the marker stores it. A table inside the data set can move with it."""
        if not (rule := self.options.group_by) or not names_a_table(rule):
            return rule
        path, root = Path(rule).resolve(), self.root.resolve()
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    def _deal(self, made: Generated) -> None:
        folds = splits.make_folds(self.root, self.groups, self.options.folds, self._asked or ())
        self.made = replace(made, tests=[fold.test for fold in folds.values()])
        self.folds, self.numbers = dict(folds.items()), list(folds)

    def _use(self, made: Generated) -> None:
        self.made, folds = made, made.folds(frozenset(self.late))
        for number in self._asked or folds:
            train, test = folds[number]
            self.folds[number] = Fold([] if self._test_only else train, test)

    def _read(self, additions: Collection[str] | None) -> None:
        remedy = f"move {self._where} away to have new splits made"
        if self.options.folds not in (None, len(self.numbers)):
            self.problems.add(
                f"{self._where}: has {len(self.numbers)} splits, not {self.options.folds} as "
                f"--folds asks; {remedy}"
            )
        stored, numbers = self._stored, self._asked or self.numbers or [1]
        places: dict[SplitName, dict[str, str]] = {}
        # If a video or a split is missing, reading the lists says so.
        if stored and stored.groups.keys() <= self.groups.keys() and {*numbers} <= {*self.numbers}:
            if self.options.group_by == BY_VIDEO != stored.by:
                self.problems.add(f"{self._where}: was made by subject, not by video; {remedy}")
            self._use(stored)
            with self.problems.catch():
                self._extend(stored, additions)
        else:
            for number in numbers:
                train = {} if self._test_only else self._read_list("train", number)
                places[number] = self._read_list("test", number)
                self.folds[number] = Fold(list(train), list(places[number]))
        for split, fold in self.folds.items():
            trained = {self.groups.get(name, name): name for name in fold.train}
            for name in fold.test:
                at = places.get(split, {}).get(name) or splits.list_path(self.root, "test", split)
                if name in fold.train:
                    self.problems.add(f"{at}: {name} is in the training list too")
                elif other := trained.get(self.groups.get(name, name)):
                    self.problems.add(
                        f"{at}: {name} has the same subject as the training video {other}; "
                        f"move {self._where} away to have folds made by subject"
                    )

    def _extend(self, stored: Generated, additions: Collection[str] | None) -> None:
        """Finds the videos that the stored splits lack, and places them unless they are late."""
        new = [video for video in self.folder.videos if video not in stored.groups]
        if additions is not None:
            self.late = [video for video in [*stored.additions, *new] if video not in additions]
            new = [video for video in new if video in additions]
        if self._test_only:
            new = []
        if self.options.group_by is None:
            self.groups = (
                self._stored_rule(stored, [*stored.groups, *new]) if new else stored.groups
            )
        self.new, videos = new, [*stored.groups, *new]
        self.groups = {video: self.groups[video] for video in videos}
        self._use(replace(stored.with_videos(self.groups), groups=self.groups))

    def _stored_rule(self, stored: Generated, videos: list[str]) -> dict[str, str]:
        rule = BY_VIDEO if stored.by == BY_VIDEO else stored.group_by
        try:
            if rule:
                rule = str(self.root / rule) if names_a_table(rule) else rule
                return splits.read_groups(rule, videos)
            if (found := subjects.subjects_in_names(videos)) is None:
                raise DassError(f"{videos[-1]!r} has no clear subject in its name")
        except DassError as error:
            raise DassError(
                f"{self._where}: a new video cannot be placed by subject: {error}; pass --group-by "
                "with a pattern or a table that has every video"
            ) from error
        return found

    def _read_list(self, part: str, number: int) -> dict[str, str]:
        """Returns the videos of a split list, each with the file and line that names it."""
        found: dict[str, str] = {}
        with self.problems.catch():
            for written, at in splits.read_list(self.root, part, number):
                with self.problems.catch():
                    name = self.folder.find_video(written, at)
                    if found.setdefault(name, at) != at:
                        line = found[name].rpartition(", ")[2]
                        raise DassError(f"{at}: {written} is listed on {line} already")
        return found
