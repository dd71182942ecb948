"""The server of a federation whose sites are other processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dass.data.classes import read_mapping
from dass.data.dataset import PlainDataSet
from dass.data.options import ReadOptions
from dass.devices import choose_device
from dass.errors import DassError
from dass.federated.config import Config
from dass.federated.fleet import FleetGrid, listening
from dass.federated.frames import FrameRun
from dass.federated.images.data import holds_images, read_images
from dass.federated.images.run import ImageRecord, ImageRun
from dass.federated.keys import is_loopback, read_site_keys
from dass.federated.network import check_buildable
from dass.federated.rounds import PARTITION, Run, Scored, Sites, as_resumed, run_rounds
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.runs.record import SegmentationFolder

DEFAULT_PORT = 8642


@dataclass(frozen=True)
class Listener:
    """Where the server listens. Any host other than loopback needs all three paths.

    Attributes:
        host: The address to listen on.
        port: The port, or 0 for any free one.
        certificate: The server's TLS certificate.
        certificate_key: That certificate's private key.
        site_keys: A folder with a public key NAME.pub for each site that may join.
    """

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    certificate: Path | None = None
    certificate_key: Path | None = None
    site_keys: Path | None = None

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
    split: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> Scored | None:
    """Waits for the sites to join, runs the rounds, and writes the run.

    Args:
        source: A mapping.txt with every site's classes, or a data set that has one, and test data
            to score on.
        out: The run folder to write.
        config: The method, the model and its training. By default `Config()`.
        sites: How many sites to wait for before the first round.
        listener: Where to listen, and with which keys. By default on the loopback interface.
        round_seconds: A site that takes longer than this misses the round.
        split: Which split's train and test lists to use. By default 1.
        resume: Whether to continue the run in `out` from its last finished round. Settings that
            you leave out keep the run's own values.
        overwrite: Whether to replace the run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        monitor: Is told of the progress.
        **options: Keywords of `ReadOptions`, for reading the data set.

    Returns:
        The scores on the test data, or None if `source` has none.
    """
    source, listener, monitor = Path(source), listener or Listener(), monitor or Monitor()
    config, options = as_resumed(config or Config(), out, resume, {"split": split, **options})
    split = options.pop("split", 1)
    options = {name: value for name, value in options.items() if name not in PARTITION}
    config = config.resolved(config.takes_images if source.is_file() else holds_images(source))
    keys = read_site_keys(listener.site_keys) if listener.site_keys else None
    if sites < 1 or not 0 < round_seconds < 1e9:
        raise DassError(
            f"sites and round_seconds must be positive, not {sites} and {round_seconds}"
        )
    if keys is not None and len(keys) < sites:
        raise DassError(f"{listener.site_keys}: has {len(keys)} .pub files for {sites} sites")
    folder = RunFolder(out, ImageRecord) if config.takes_images else SegmentationFolder(out)
    folder.check_request(resume=resume, overwrite=overwrite)

    run: Run
    where = choose_device(device)
    if not isinstance(folder, SegmentationFolder):
        test = None if source.is_file() else read_images(source, "test")
        run = ImageRun(folder, test.names if test else read_mapping(source).names, where, test)
    elif source.is_file():
        run = FrameRun(folder, read_mapping(source).names, where)
    else:
        data = PlainDataSet(source, ReadOptions(**options), [split], test_only=True, whole=True)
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
