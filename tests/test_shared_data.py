"""A test may skip for want of its data only when the whole data folder is absent."""

import pytest

from testing.shared import golden, shared

OUTCOMES = (pytest.skip.Exception, pytest.fail.Exception)


@pytest.mark.parametrize("read", [shared, golden])
@pytest.mark.parametrize(("folder", "outcome"), [("absent", OUTCOMES[0]), (".", OUTCOMES[1])])
def test_missing_data_skips_without_the_folder_and_fails_with_it(
    monkeypatch, tmp_path, read, folder, outcome
):
    monkeypatch.setattr("testing.shared.SHARED", tmp_path / folder)
    # Both are caught, since a wrong skip would otherwise skip this test too.
    with pytest.raises(OUTCOMES, match=r"ltam.* is not in .*set DASS_TEST_DATA") as raised:
        read("ltam")
    assert raised.type is outcome


def test_data_that_is_there_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr("testing.shared.SHARED", tmp_path)
    (tmp_path / "clips").mkdir()
    assert shared("clips") == tmp_path / "clips"
