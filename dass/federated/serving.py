"""The server of a federation whose sites are other processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dass.data.classes import read_mapping
from dass.data.dataset import DataSet
from dass.data.options import ReadOptions
from dass.devices import choose_device
from dass.errors import DassError
from dass.federated.config import Config
from dass.federated.frame_run import FrameRun
from dass.federated.images.files import holds_images, read_images
from dass.federated.images.run import ImageRun, image_folder
from dass.federated.keys import is_loopback, read_site_keys
from dass.federated.network import check_buildable
from dass.federated.rounds import Run, Scored, Sites, run_rounds
from dass.progress import Monitor
from dass.runs.folder import RunFolder

DEFAULT_PORT = 8642


@dataclass(frozen=True)
class Listener:
    """Any host but loopback needs all three paths."""

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    certificate: Path | None = None
    certificate_key: Path | None = None
    site_keys: Path | None = None  # a folder with NAME.pub for each site

    def __post_init__(self) -> None:
        given = [p is not None for p in (self.certificate, self.certificate_key, self.site_keys)]
        if not all(given) and (any(given) or not is_loopback(self.host)):
            why = "they go together" if any(given) else f"{self.host} is not the loopback interface"
            raise DassError(f"pass --certificate, --certificate-key and --site-keys: {why}")


def serve(
    source: Path | str,
    out: Path | str,
    config: Config | None = None,
    *,
    sites: int,
    listener: Listener | None = None,
    round_seconds: float = 3600,
    split: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> Scored | None:
    """Waits for that many sites, and runs the rounds. A site that takes longer misses its round.

    `source` is a mapping file with all the classes, or a data set that also has test data to
    score on. `options` are those of `ReadOptions`.
    """
    from dass.federated.fleet import FleetGrid, listening

    source, listener, monitor = Path(source), listener or Listener(), monitor or Monitor()
    config = config or Config()
    config = config.resolved(config.takes_images if source.is_file() else holds_images(source))
    keys = read_site_keys(listener.site_keys) if listener.site_keys else None
    if sites < 1 or not 0 < round_seconds < 1e9:
        raise DassError(
            f"sites and round_seconds must be positive, not {sites} and {round_seconds}"
        )
    if keys is not None and len(keys) < sites:
        raise DassError(f"{listener.site_keys}: has {len(keys)} .pub files for {sites} sites")
    folder = image_folder(out) if config.takes_images else RunFolder(out)
    folder.check_request(resume=resume, overwrite=overwrite)

    run: Run
    where = choose_device(device)
    if not isinstance(folder, RunFolder):
        test = None if source.is_file() else read_images(source, "test")
        run = ImageRun(folder, test.names if test else read_mapping(source).names, where, test)
    elif source.is_file():
        run = FrameRun(folder, read_mapping(source).names, where)
    else:
        data = DataSet(source, ReadOptions(**options), [split], test_only=True, whole=True)
        data.classes.background(data.options.background)
        run = FrameRun(folder, data.classes.names, where, data.split(split), split)
    check_buildable(config, run.classes)

    grid = FleetGrid()
    names = {grid.add_node(key): name for name, key in (keys or {}).items()}
    tls = None
    if listener.certificate and listener.certificate_key:
        tls = listener.certificate, listener.certificate_key
    with listening(grid, listener.host, listener.port, tls, needs_keys=keys is not None) as port:
        monitor.noted(f"Listening on {listener.host} port {port}.")
        everyone = Sites(grid, sites, names, round_seconds)
        return run_rounds(config, run, everyone, monitor, resume=resume, overwrite=overwrite)
