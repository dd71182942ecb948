"""Models of the Hugging Face hub, or of a folder like one there. It needs transformers."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dass.errors import DassError, one_line


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """Gives the library, which would list a classifier's unused keys and draw over our bars."""
    # Imported here because it takes seconds.
    import transformers

    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    # The hub's client, safetensors and each model have errors of their own.
    except Exception as error:
        raise DassError(f"{name}: cannot be loaded: {one_line(error)}") from error
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def load_model(name: str, revision: str | None) -> tuple[Any, str, str | None]:
    """Also the name and the revision that will load it again."""
    with loading(name) as transformers:
        if Path(name).is_dir():
            name, revision = str(Path(name).resolve()), None
        else:
            config = transformers.utils.cached_file(name, "config.json", revision=revision)
            revision = Path(config).parent.name
        model, report = transformers.AutoModel.from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
    for key in sorted(report["missing_keys"]):
        if "pooler" not in key:
            raise DassError(f"{name}: has no weights for {key}")
        # Unused here. Its random values would change the digest.
        model.state_dict()[key].zero_()
    return model.eval(), name, revision


def digest_of(state: Mapping[str, Tensor]) -> str:
    """Of the values alone, since libraries rename their keys."""
    floats = (
        t.detach().cpu().float().contiguous() for t in state.values() if t.is_floating_point()
    )
    parts = sorted(hashlib.sha256(tensor.numpy().data).digest() for tensor in floats)
    return hashlib.sha256(b"".join(parts)).hexdigest()
