"""Servers and sites on the loopback interface."""

import datetime
import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import httpx
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec

from dass import DassError, load
from dass.data import read_split, write_synthetic_data
from dass.data.synthetic import CLASSES
from dass.federated import join, simulate
from dass.federated.simulation import deal_classes, deal_examples
from dass.training import evaluate_run
from tests.federated.conftest import PATIENCE, Heard, port_in, wait_for
from tests.stack.conftest import assert_same_weights


def write_sites(data, root, count):
    """As `simulate` deals them, each with only its own classes and no mapping or splits."""
    train, sites = read_split(data, 1).train, []
    shares, classes = deal_examples(len(train), count, 0), deal_classes(7, count, None, 0)
    for number, (share, own) in enumerate(zip(shares, classes, strict=True), start=1):
        folder = root / str(number)
        (folder / "features").mkdir(parents=True)
        (folder / "groundTruth").mkdir()
        labelled = set()
        for video in (train[n] for n in share):
            np.save(folder / f"features/{video.name}.npy", video.features())
            labels = [CLASSES[n] if n in own else "other" for n in video.labels]
            (folder / f"groundTruth/{video.name}.txt").write_text("\n".join(labels))
            labelled |= set(labels) - {"other"}
        assert len(labelled) == len(own)
        sites.append((folder, sorted(labelled)))
    return sites


class Command:
    def __init__(self, log, *arguments):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "dass", "federate", *map(str, arguments), "--threads", "1"],
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def said(self, words=""):
        return words in (text := self.log.read_text()) and text

    def kill(self):
        self.process.kill()
        self.process.wait()

    def assert_ends_alone(self):
        assert self.process.wait(PATIENCE) == 0, self.said()
        with pytest.raises(ProcessLookupError):
            os.killpg(self.process.pid, 0)


@pytest.mark.long
def test_three_sites_in_their_own_processes_survive_deaths(config, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_synthetic_data(data, videos=11, channels=10, actions=8)
    settings = ["--method", "fedseg", "--option", "n_layers=3", "--option", "n_features=16"]
    with ExitStack() as stack:

        def start(name, *arguments):
            stack.callback((command := Command(tmp_path / f"{name}.log", *arguments)).kill)
            return command

        serving = ["serve", data, "--out", run, *settings]
        server = start("first", *serving, "--sites", 3, "--rounds", 99, "--port", 0)
        port = wait_for(lambda: port_in(server.said() or ""))
        sites = [
            start(folder.name, "join", folder, "--server", f"127.0.0.1:{port}", *flags)
            for folder, labelled in write_sites(data, tmp_path, 3)
            if (flags := [word for name in labelled for word in ("--labelled", name)])
        ]
        wait_for(lambda: sites[0].said("round 3/99"))
        server.kill()
        done = load(run).epochs_trained
        assert done >= 2
        # The same code gives the same weights, whether the sites are processes or not.
        simulate(data, tmp_path / "simulated", replace(config, rounds=done), sites=3)
        assert_same_weights(run, tmp_path / "simulated")

        again = ["--sites", 3, "--rounds", done + 3, "--port", port, "--round-seconds", 8]
        server = start("second", *serving, *again, "--resume")
        wait_for(lambda: sites[2].said(f"round {done + 1}/{done + 3}"))
        sites[2].process.send_signal(signal.SIGKILL)
        for command in (server, *sites[:2]):
            command.assert_ends_alone()
    assert server.said(f"Resuming after round {done}.") and server.said("site 3 is gone")
    results = json.loads((run / "results.json").read_text())
    assert len(results["losses"]) == done + 3
    assert list(results["rounds"][-1]["local_seconds"]) == ["1", "2"]
    assert evaluate_run(run).notes == ["Which videos the sites trained on is not known."]
    assert not list(tmp_path.glob("[123]/splits"))


def write_certificate(folder, name):
    key, today = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    day, hosts = datetime.timedelta(1), [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    certificate = x509.CertificateBuilder(
        subject, subject, key.public_key(), 1, today - day, today + day
    ).add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    pem, paths = formats.Encoding.PEM, (folder / f"{name}.pem", folder / f"{name}.key")
    paths[0].write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    )
    return paths


def write_key(path):
    key, kind = ec.generate_private_key(ec.SECP384R1()), formats.PrivateFormat.OpenSSH
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(key.private_bytes(formats.Encoding.PEM, kind, formats.NoEncryption()))
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    path.with_suffix(".pub").write_bytes(public)
    return path


def test_with_tls_only_a_site_with_a_listed_key_gets_in(data, config, tmp_path, start_server):
    certificate, key = write_certificate(tmp_path, "server")
    listed, unlisted = write_key(tmp_path / "keys/Lab A"), write_key(tmp_path / "else/intruder")
    config = replace(config, rounds=1)
    address, heard, server = start_server(
        data / "mapping.txt", config, certificate, key, listed.parent
    )
    try:
        with pytest.raises(DassError, match="lacks the site's key"):
            join(data, address, site_key=unlisted, certificate=certificate, patience=0)
        with pytest.raises(DassError, match="CERTIFICATE_VERIFY_FAILED"):
            join(data, address, site_key=listed, certificate=write_certificate(tmp_path, "x")[0])
        with pytest.raises(DassError, match=address):
            join(data, address, patience=0)
        assert len(heard.lines) == 2
    finally:
        join(data, address, site_key=listed, certificate=certificate)
    assert server.result(PATIENCE) is None
    assert list(json.loads((tmp_path / "run/results.json").read_text())["sites"]) == ["Lab A"]
    with pytest.raises(DassError, match="has no data set of its own; pass --data and --split"):
        evaluate_run(tmp_path / "run")
    assert evaluate_run(tmp_path / "run", data=data, split=1).scores.videos == 1


def test_a_site_that_was_too_slow_comes_back(data, config, start_server):
    address, heard, server = start_server(data, replace(config, rounds=1), round_seconds=2)

    class SlowOnce(Heard):
        def noted(self, message):
            if message.startswith("round"):
                wait_for(lambda: heard.failures)

    join(data, address, name="slow", monitor=SlowOnce())
    assert heard.failures[0] == "round 1: site slow is gone, or too slow"
    assert server.result(PATIENCE).epoch == 1


def test_a_site_that_does_not_fit_is_told_why(data, images, config, tmp_path, start_server):
    address, heard, server = start_server(data, replace(config, rounds=1))
    try:
        # Flower's routes for submitting code, and for registering keys, are not there.
        with httpx.Client(base_url=f"http://{address}", trust_env=False) as client:
            assert client.post("/v1/fleet/pull-messages").status_code == 415
            headers = {"content-type": "application/protobuf"}
            for route in ("control/start-run", "control/register-node", "runtime/push-messages"):
                assert client.post(f"/v1/{route}", headers=headers).status_code == 404
        write_synthetic_data(tmp_path / "wide", videos=3, channels=11)
        with pytest.raises(DassError, match="refuses this site: its data has 11 channels, not 10"):
            join(tmp_path / "wide", address)
        with pytest.raises(DassError, match="it has images, which the model dass does not take"):
            join(images, address, labelled=["red"])
        ((own, _),) = write_sites(data, tmp_path, 1)
        for path in own.glob("groundTruth/*"):
            path.write_text(path.read_text().replace("pour", "spill"))
        with pytest.raises(DassError, match="has no 'pour', which the server has; say with"):
            join(own, address)
        with pytest.raises(DassError, match="'spill' is not in the server's classes"):
            join(own, address, labelled=["take", "spill"], name="kitchen")
        assert heard.failures[-1].startswith("site kitchen is refused")
        assert not (tmp_path / "run").exists()
    finally:
        join(data, address)
    assert server.result(PATIENCE).scores.videos == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--host", "0.0.0.0"), "0.0.0.0 is not the loopback interface"),
        (("--host", ""), "is not the loopback interface"),
        (("--certificate", "a", "--certificate-key", "b"), "they go together"),
        (("--option", "window=4"), "bad option"),
    ],
)
def test_a_server_refuses_before_it_listens(dass, data, tmp_path, arguments, words, monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *a, **k: pytest.fail("it listened"))
    command = ("federate", "serve", data, "--sites", 1, "--out", tmp_path / "run")
    dass(*command, *arguments).assert_error(words)


def test_a_site_sends_nothing_in_the_clear_to_another_machine(dass, data, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *a, **k: pytest.fail("it looked for it"))
    dass("federate", "join", data, "--server", "server.invalid").assert_error("--site-key")
    dass("federate", "join", data, "--server", "https://localhost").assert_error("HOST:PORT")
    key = data / "mapping.txt"
    dass("federate", "join", data, "--site-key", key).assert_error(key, "ssh-keygen")


def test_flower_is_told_to_call_nobody():
    from flwr.supercore import telemetry

    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
    assert os.environ["FLWR_DISABLE_UPDATE_CHECK"] == "1"
    assert os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] == "1"
