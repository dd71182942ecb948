"""What the data of all sites must have in common, and the model then asks of its input."""

from typing import NamedTuple

from dass.data.features import column_order
from dass.data.origins import Extraction, difference
from dass.errors import DassError


class FeatureSchema(NamedTuple):
    images: bool
    channels: int
    columns: list[str] | None = None  # of features that came as tables
    extraction: Extraction | None = None  # of features that `dass extract` made

    def without_paths(self) -> "FeatureSchema":
        return self._replace(extraction=self.extraction and self.extraction.without_paths())

    def joined_by(self, site: "FeatureSchema") -> "FeatureSchema":
        """With that site's frame rates too. Raises a DassError if its data does not fit."""
        if site.channels != self.channels:
            raise DassError(f"its data has {site.channels} channels, not {self.channels}")
        if site.columns is not None and len(site.columns) != site.channels:
            raise DassError(f"it names {len(site.columns)} columns for {site.channels} channels")
        if bool(site.columns) != bool(self.columns):
            whose = "its features" if site.columns else "the others' features"
            raise DassError(f"only {whose} have named columns")
        column_order(site.columns, self.columns, "its data")
        if site.extraction is None or self.extraction is None:
            if site.extraction or self.extraction:
                whose = "its features" if site.extraction else "the others' features"
                raise DassError(f"only {whose} have the records of dass extract beside them")
            return self
        # The site is told the cause, so that names no path.
        if cause := difference(
            site.extraction.extractor, self.extraction.without_paths().extractor
        ):
            raise DassError(f"its features were not made as the others' were, but with {cause}")
        return self._replace(extraction=self.extraction.with_rates_of(site.extraction))
