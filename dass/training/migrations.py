"""Brings the settings of a run that an earlier release stored up to today's format."""

from pathlib import Path
from typing import Any

from dass.errors import DassError

# AugmentedEpoch 2 and 4 add only fields whose defaults say what earlier runs did.
FORMAT_VERSION = 4

_ABSENT_BEFORE_3 = {
    "swap": 0.0,
    "warp": 0.0,
    "class_noise": 0.0,
    "average": False,
    "warmup_epochs": 0,
}


def migrated(config: dict[str, Any], version: Any, source: Path) -> dict[str, Any]:
    if version not in range(1, FORMAT_VERSION + 1):
        raise DassError(
            f"{source}: has format version {version}, and this release reads 1 to "
            f"{FORMAT_VERSION}; upgrade dass"
        )
    if version < 3:
        config = _ABSENT_BEFORE_3 | config
        if config.get("model") == "dass" and isinstance(config.get("options"), dict):
            config["options"] = {"priors": False} | config["options"]
    return config
