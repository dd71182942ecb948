"""Reads the sites' ECDSA keys, as `ssh-keygen` writes them, and recognises loopback hosts."""

import ipaddress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from dass.errors import DassError
from dass.files import read_text, visible_files

_ADVICE = "make one with: ssh-keygen -t ecdsa -b 384 -N '' -f NAME"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_site_keys(folder: Path) -> dict[str, bytes]:
    """Reads each NAME.pub in a folder, and returns the public keys by NAME."""
    keys: dict[str, bytes] = {}
    for path in (p for p in visible_files(folder) if p.suffix.lower() == ".pub"):
        text = read_text(path).strip().encode()
        try:
            key = serialization.load_ssh_public_key(text)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise DassError(f"{path}: not a public ECDSA key; {_ADVICE}")
        if public_key_to_bytes(key) in keys.values():
            raise DassError(f"{path}: another site has the same key")
        keys[path.stem] = public_key_to_bytes(key)
    return keys


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    text = read_text(path).encode()
    try:
        key = serialization.load_ssh_private_key(text, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise DassError(f"{path}: not a private ECDSA key without a passphrase; {_ADVICE}")
    return key
