"""The emulator's twins of PTX instructions, against the registers that an H100 gave."""

import ctypes

import numpy as np
import pytest

from testing import emulation
from testing.shared import shared

pytestmark = pytest.mark.without_gpu

TWINS = ("tf32", "bf16", "f16", "cvt")


def twin_and_card(twin, name):
    with np.load(shared("gpu/instructions.npz")) as record:
        given, recorded = record[f"{name}/in"], record[f"{name}/out"]
    result = np.zeros_like(recorded)
    library = ctypes.CDLL(emulation.build_emulated_cuda())
    library.run_twin(TWINS.index(twin), given.ctypes, result.ctypes)
    return result, recorded


@pytest.mark.parametrize("name", ["tf32", "tf32_unrounded", "bf16", "f16"])
def test_mma_gives_what_the_card_gave(name):
    twin, card = (r.view(np.float32) for r in twin_and_card(name.split("_")[0], f"mma_{name}"))
    # The card cuts its sum where the twin rounds it. A rounded operand shows 1000 times more.
    np.testing.assert_allclose(twin, card, rtol=0, atol=2**-22 * np.abs(card).max())


def test_conversions_give_the_cards_bits():
    np.testing.assert_array_equal(*twin_and_card("cvt", "cvt"))
