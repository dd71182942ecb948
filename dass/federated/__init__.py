"""Trains one model across sites that keep their data (FedSeg). It needs the extra `federated`."""

import logging
import os
from typing import TYPE_CHECKING

from dass.imports import lazy_exports

if TYPE_CHECKING:
    from dass.federated.config import Config
    from dass.federated.contrast import RegionBank, pseudo_labels
    from dass.federated.joining import join
    from dass.federated.serving import Listener, serve
    from dass.federated.simulation import simulate
    from dass.models.partial_loss import back_cross_entropy

__all__ = [
    "Config",
    "Listener",
    "RegionBank",
    "back_cross_entropy",
    "join",
    "pseudo_labels",
    "serve",
    "simulate",
]
__getattr__ = lazy_exports(__name__, extra="federated")

# Flower reads these when it is imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
)
# Flower logs every request. What a user needs reaches the monitor.
logging.getLogger("flwr").disabled = "FLWR_LOG_LEVEL" not in os.environ
