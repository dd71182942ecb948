"""Pauses of the server, a site or a simulation, made by moving Flower's clock."""

import datetime
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from flwr.supercore import date
from flwr.supernode.fleet_http_client import FleetHttpClient

from dass import DassError
from dass.data import write_synthetic_data
from dass.federated import connection, fleet, join, joining, roster, serving, simulate, site
from dass.federated.connection import Connection
from dass.progress import Monitor
from tests.federated.conftest import PATIENCE, Heard, wait_for
from tests.federated.test_network import write_certificate, write_key, write_sites
from tests.stack.conftest import assert_same_weights

DAY = 86_400


@pytest.fixture
def config(config):
    return replace(config, method="backce", rounds=2)


@pytest.fixture(autouse=True)
def skip(monkeypatch):
    """Moves Flower's clock on, as a pause of every process would."""
    ahead = []

    def now(tz):
        return datetime.datetime.now(tz) + datetime.timedelta(seconds=sum(ahead))

    clock = SimpleNamespace(datetime=SimpleNamespace(now=now), UTC=datetime.UTC)
    monkeypatch.setattr(date, "datetime", clock)
    monkeypatch.setattr(joining, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(connection, "_POLL_SECONDS", 0.01)
    return ahead.append


@pytest.fixture
def grid(monkeypatch):
    """The grid of the next server."""
    grid = fleet.FleetGrid()
    monkeypatch.setattr(serving, "FleetGrid", lambda: grid)
    return grid


def run_for(grid, seconds):
    """Lets time pass while the server runs."""
    with grid.state.lock:
        grid.clock.seconds += seconds
        grid.get_node_ids()


def test_pauses_and_lost_requests_change_no_weight(
    data, config, tmp_path, start_server, grid, skip, monkeypatch
):
    def lose_answer():
        skip(DAY)
        raise httpx.ReadTimeout("timed out")

    # Each of these follows one request of the second site, once it has trained its first round.
    after = {
        "PushMessages": [lambda: skip(DAY), lose_answer, lambda: run_for(grid, 600)],
        "PullMessages": [lose_answer],
        "PullObject": [lose_answer],
        "PushObject": [lambda: None, lose_answer],
    }
    said, second = Heard(), []

    def interrupted(name, request):
        def call(client, message):
            response = request(client, message)
            if name == "PullMessages" and not response.messages_list:
                return response
            if "round 1/2" in str(said.lines) and client in second and after[name]:
                after[name].pop(0)()
            return response

        return call

    def remember(self, enter=Connection.__enter__):
        second.extend([self.client] * (threading.current_thread() is threading.main_thread()))
        return enter(self)

    monkeypatch.setattr(Connection, "__enter__", remember)
    for name in after:
        monkeypatch.setattr(
            FleetHttpClient, name, interrupted(name, getattr(FleetHttpClient, name))
        )
    address, heard, server = start_server(data, config, sites=2)
    (one, its_own), (two, other) = write_sites(data, tmp_path, 2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(join, one, address, labelled=its_own)
        join(two, address, labelled=other, monitor=said)
    server.result(PATIENCE)
    assert not heard.failures and not any(after.values())
    assert sum(line.startswith("round") for line in said.lines) == 2

    def slowly(*arguments, train=site.LocalTrainer.train):
        skip(DAY)
        return train(*arguments)

    monkeypatch.setattr(site.LocalTrainer, "train", slowly)
    simulate(data, tmp_path / "simulated", config, sites=2, monitor=(heard := Heard()))
    assert not heard.failures
    assert_same_weights(tmp_path / "run", tmp_path / "simulated")


def test_a_silent_site_is_gone_once_its_connection_closes_or_its_key_returns(grid, skip, tmp_path):
    key = joining.read_private_key(write_key(tmp_path / "key"))
    with fleet.listening(grid, "127.0.0.1", 0, None, needs_keys=True) as port:
        first, second = (Connection(f"127.0.0.1:{port}", None, key) for _ in range(2))
        node = grid.add_node(first.public_key)
        first.connect()
        first.connect()
        with pytest.raises(httpx.HTTPStatusError):
            second.connect()
        run_for(grid, 600)
        assert set(grid.get_node_ids()) == {node}
        with pytest.raises(httpx.HTTPStatusError):
            second.connect()
        assert not grid.get_node_ids()
        second.connect()
        first.client.close()
        second.client.close()
        wait_for(lambda: not grid.state.connected())
        # After its own pause, the server leaves a site the time to connect again.
        skip(DAY)
        run_for(grid, 0)
        run_for(grid, 70)
        assert set(grid.get_node_ids()) == {node}
        run_for(grid, 20)
        assert not grid.get_node_ids()
    with pytest.raises(DassError, match="has stopped listening"):
        grid.get_node_ids()


def test_a_refused_site_can_come_back_with_the_same_key(data, config, tmp_path, start_server, grid):
    (certificate, own_key), key = write_certificate(tmp_path, "server"), write_key(tmp_path / "k/a")
    address, _, server = start_server(data, config, certificate, own_key, key.parent)
    write_synthetic_data(tmp_path / "wide", videos=3, channels=11)
    with pytest.raises(DassError, match="refuses this site"):
        join(tmp_path / "wide", address, site_key=key, certificate=certificate)
    join(data, address, site_key=key, certificate=certificate)
    assert server.result(PATIENCE).epoch == 2
    assert not len(grid.store) and not grid.state.message_ins_store


def test_neither_a_pause_nor_an_outage_uses_up_a_sites_patience(data, skip, monkeypatch):
    request = httpx.Request("POST", "http://127.0.0.1")
    refusal = httpx.HTTPStatusError("", request=request, response=httpx.Response(401))
    errors = [httpx.ReadTimeout(""), httpx.ReadTimeout(""), refusal, DassError("it went on")]

    def connect(_):
        skip(DAY)
        raise errors.pop(0)

    monkeypatch.setattr(Connection, "connect", connect)
    with pytest.raises(DassError, match="it went on"):
        join(data)


def test_a_server_whose_run_has_failed_says_so(data, config, start_server, grid):
    _, _, server = start_server(data, config)
    grid.state.finish_task(grid.task_id, "failed", "a reason")
    with pytest.raises(DassError, match=r"Flower has ended the run \(a reason\); .* --resume"):
        server.result(PATIENCE)


def test_a_round_that_no_site_can_finish_in_time_ends_the_run(data, config, start_server, grid):
    address, heard, server = start_server(data, config)

    class Slow(Monitor):
        def noted(self, message):
            if message.startswith("round"):
                count = len(heard.failures)
                run_for(grid, 3601)
                wait_for(lambda: len(heard.failures) > count)

    with pytest.raises(DassError, match=address):
        join(data, address, monitor=Slow(), patience=0)
    with pytest.raises(DassError, match="within 3600 seconds in 3 tries; raise --round-seconds"):
        server.result(PATIENCE)


def test_a_simulation_does_not_wait_for_a_refused_site(data, config, tmp_path, monkeypatch):
    monkeypatch.setattr(roster, "MAX_CHANNELS", 5)
    with pytest.raises(DassError, match="a simulated site is refused: its data has 10 channels"):
        simulate(data, tmp_path / "run", config, sites=2)
