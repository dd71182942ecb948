"""Connects a site to a federation's server, and trains until the last round."""

import ssl
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
import torch
from flwr.clientapp import ClientApp

from dass.data.classes import ClassNames
from dass.data.dataset import PlainDataSet
from dass.data.options import ReadOptions
from dass.data.partial_labels import class_names
from dass.devices import choose_device
from dass.errors import DassError, one_line
from dass.federated import messages
from dass.federated.connection import LOST, REQUEST_SECONDS, AwakeClock, Connection
from dass.federated.frames import Videos
from dass.federated.images.data import holds_images, read_images
from dass.federated.keys import is_loopback, read_private_key
from dass.federated.serving import DEFAULT_PORT
from dass.federated.site import Site, answer, site_app
from dass.federated.site_data import SiteData
from dass.progress import Monitor

_RETRY_SECONDS = 1.0
# Retrying cannot fix these TLS errors.
_WRONG_TLS = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
# A refused site retries this often, which outlasts the server's record of its killed process.
_MOST_REFUSALS = 25


def join(
    data: Path | str,
    server: str = "127.0.0.1",
    *,
    labelled: Sequence[str] = (),
    ignored: Sequence[str] = (),
    name: str | None = None,
    site_key: Path | str | None = None,
    certificate: Path | str | None = None,
    patience: float = 3600,
    split: int = 1,
    device: str | torch.device | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> None:
    """Takes part in a federation as one site, and returns after the server's last round.

    Args:
        data: The site's data set of videos or images. It stays at the site.
        server: The server's address, as HOST or HOST:PORT.
        labelled: The classes that were annotated here. It may be empty only if the data has every
            class of the server. Any label that is neither labelled nor ignored means "none of the
            labelled classes".
        ignored: Labels that say nothing about the class.
        name: The site's name. The default is the folder's name. With `site_key`, the server names
            the site instead.
        site_key: The site's private ECDSA key. It turns TLS on, and is required for any server that
            is not on the loopback interface.
        certificate: The PEM certificate to trust. The default is the system's certificates.
        patience: The number of seconds to keep trying an unreachable server.
        split: The split whose training videos are used. Without splits, all videos are used.
        device: The torch device. The default is a GPU if there is one.
        monitor: Receives notes on the connection and on each round.
        **options: Fields of `ReadOptions`.
    """
    root, monitor = Path(data), monitor or Monitor()
    host, address = _parse(server)
    if site_key is None and (certificate or not is_loopback(host)):
        raise DassError(f"pass --site-key: connecting to {server} needs TLS and a key")
    key, tls = (read_private_key(Path(site_key)), _trust(certificate)) if site_key else (None, None)
    own_data: SiteData
    if holds_images(root):
        own_data = read_images(root, "train")
    else:
        videos = PlainDataSet(root, ReadOptions(**options), [split], whole=True)
        own_data = Videos(videos, videos.split(split).train)
    own = ClassNames(own_data.names, f"the classes of {root}")
    left_out = class_names(ignored, own, "--ignored")
    declared = class_names(labelled, own, "--labelled")
    if both := set(declared) & set(left_out):
        raise DassError(f"{min(both)!r} is both labelled and ignored")
    occurring = [label for label in own_data.occurring() if label not in left_out]
    # The server names a site that has a key.
    name = "" if key else name or root.resolve().name
    site = Site(name, own_data, declared or occurring, left_out, choose_device(device))

    def check(greeting: messages.Greeting) -> None:
        here = ClassNames(occurring, "")
        if not declared and (others := [c for c in greeting.classes if here.find(c) is None]):
            raise DassError(
                f"{root}: has no {others[0]!r}, which the server has; say with --labelled which "
                "classes were annotated here"
            )

    with Connection(address, tls, key) as connection:
        farewell = _take_part(
            connection, site_app(site, monitor), check, address, patience, monitor
        )
    if farewell.refusal:
        raise DassError(f"{address} refuses this site: {farewell.refusal}")


def _take_part(
    connection: Connection,
    app: ClientApp,
    check: Callable[[messages.Greeting], None],
    address: str,
    patience: float,
    monitor: Monitor,
) -> messages.Farewell:
    outage, refusals, said, reply = None, 0, "", None
    while True:
        try:
            connection.connect()
            outage, refusals, said = None, 0, ""
            monitor.noted(f"Connected to {address}.")
            while (message := connection.receive()).metadata.message_type != messages.FAREWELL:
                if message.metadata.message_type == messages.GREETING:
                    check(messages.note_of(message, messages.Greeting))
                # A message comes again if its reply was lost. The site need not train again.
                if not reply or reply.metadata.reply_to_message_id != message.metadata.message_id:
                    reply = answer(app, message)
                connection.send(reply)
            return messages.note_of(message, messages.Farewell)
        except LOST as error:
            connection.is_lost, cause = True, _describe(error)
            outage = outage or AwakeClock(longest_step=REQUEST_SECONDS + _RETRY_SECONDS)
            outage.tick()
            refusals = refusals + 1 if isinstance(error, httpx.HTTPStatusError) else 0
            is_final = any(sign in cause for sign in _WRONG_TLS)
            if is_final or outage.seconds >= patience or refusals > _MOST_REFUSALS:
                raise DassError(f"{address}: {cause}") from error
            if cause != said:
                monitor.noted(f"{address}: {(said := cause)}. Trying again.")
            time.sleep(_RETRY_SECONDS)


def _describe(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return (
            "the server does not accept this site; it has restarted, it lacks the site's key, "
            "the key is in use, or the two clocks differ"
        )
    return one_line(error) or "no answer"


def _parse(server: str) -> tuple[str, str]:
    try:
        parts = urlsplit(f"//{server}")
        host, port = parts.hostname, parts.port or DEFAULT_PORT
    except ValueError:
        host = None
    if not host or parts.netloc != server or "@" in server:
        raise DassError(f"the server must be HOST or HOST:PORT, not {server!r}")
    return host, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _trust(certificate: Path | str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=certificate)
    except OSError as error:
        raise DassError(f"{certificate}: not a PEM certificate: {one_line(error)}") from error
