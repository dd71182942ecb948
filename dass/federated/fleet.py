"""The server's end of Flower's Fleet API, and the grids through which it reaches the sites."""

import socket
import ssl
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI, Request
from flwr.app import Message
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID, Status
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.server.superlink.linkstate.utils import create_message_error_unavailable_ins_message
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.config_loader import get_objectstore_linkstate_factories
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from dass.errors import DassError, one_line
from dass.federated.connection import AwakeClock
from dass.federated.fleet_state import FleetState

# Thirty years. Flower's arithmetic on deadlines needs a finite number.
FOREVER = 1e9
_RESUME = "repeat the command with --resume"


class LinkGrid(InMemoryGrid):
    """Flower's store of nodes and messages, kept in this process for one run."""

    state: InMemoryLinkState
    takes_newcomers = False

    def __init__(self, kind: type[InMemoryLinkState] = InMemoryLinkState) -> None:
        federation = NoOpFederationManager()
        stores, self.factory = get_objectstore_linkstate_factories(
            FLWR_IN_MEMORY_DB_NAME, federation
        )
        self.factory.state_instance = kind(federation, stores.store())
        # In this process a reply is there at once, so this clock never needs to advance.
        self.clock = AwakeClock(longest_step=0)
        super().__init__(self.factory)
        self.run_id = self.state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        (run,) = self.state.get_run_info(run_ids=[self.run_id])
        self.set_run(run)
        self.task_id = run.primary_task_id or 0
        # Each new Message takes its sender from here.
        TaskIdentity.run_id, TaskIdentity.task_id = self.run_id, self.task_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    def add_node(self, public_key: bytes) -> int:
        return self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)

    def holds(self, message_id: str) -> bool:
        return message_id in self.state.message_ins_store

    def withdraw(self, message_ids: Iterable[str]) -> None:
        """Forgets these messages, and any replies to them."""
        self.state.delete_messages(set(message_ids))


class FleetGrid(LinkGrid):
    """A grid for remote sites. A message's content travels separately, as objects in a store."""

    state: FleetState
    takes_newcomers = True

    def __init__(self) -> None:
        super().__init__(FleetState)
        self.store, self.clock = self.state.object_store, self.state.clock
        self.state.claim_task(self.task_id)
        self.state.activate_task(self.task_id)
        # Flower fails a run after a minute without a heartbeat, but only if it has a token.
        self.state.task_token_store.clear()
        self.listener: threading.Thread | None = None

    def get_node_ids(self) -> Iterable[int]:
        if self.listener and not self.listener.is_alive():
            raise DassError(f"the server has stopped listening to its sites; {_RESUME}")
        status = self.state.get_run_status({self.run_id})[self.run_id]
        if status.status != Status.RUNNING:
            raise DassError(f"Flower has ended the run ({status.details}); {_RESUME}")
        self.state.tick()
        return super().get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        identifiers = []
        for message in messages:
            with no_object_id_recompute():
                message.metadata.__dict__["_message_id"] = message.object_id
                self.store.preregister(self.run_id, get_object_tree(message))
                for identifier, part in get_all_nested_objects(message).items():
                    self.store.put(identifier, part.deflate())
            if stored := self.state.store_message_ins(remove_content_from_message(message)):
                identifiers.append(stored)
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Returns the whole replies, and an error reply for each node that is gone."""
        online, replies = set(self.get_node_ids()), []
        with self.state.lock:
            for question in message_ids:
                asked, whole = self.state.message_ins_store.get(question), None
                if arrived := self.state.whole_reply(question):
                    whole = _inflated(*arrived)
                elif asked and asked.metadata.dst_node_id in online:
                    continue
                self.withdraw([question])
                replies.append(
                    whole or create_message_error_unavailable_ins_message(question, self.run_id)
                )
        return replies

    def withdraw(self, message_ids: Iterable[str]) -> None:
        self.state.withdraw(message_ids)


def _inflated(reply: Message, objects: dict[str, bytes]) -> Message | None:
    with suppress(ValueError, LookupError, TypeError):
        whole = inflate_object_from_contents(reply.metadata.message_id, objects)
        if isinstance(whole, Message):
            # Use the metadata that Flower has verified, not the copy inside the upload.
            return make_message(reply.metadata, whole.content)
    return None


@contextmanager
def listening(
    grid: FleetGrid, host: str, port: int, tls: tuple[Path, Path] | None, needs_keys: bool
) -> Iterator[int]:
    """Serves the Fleet routes on a thread, and yields the port. `tls` is (certificate, key).

    `flower-superlink` also has a Control API on its port, where anyone may submit code for the
    server and every site to run. This function leaves that API out.
    """
    layers = [
        Middleware(BaseHTTPMiddleware, dispatch=http_error_translator),
        Middleware(ProtobufTranslationMiddleware),
        Middleware(NodeAuthMiddleware),
    ]
    app = FastAPI(openapi_url=None, middleware=layers)
    app.state.linkstate_factory, app.state.enable_supernode_auth = grid.factory, needs_keys
    callers: dict[tuple[str, int] | None, int] = {}  # nodes, by the address of a connection

    def connected() -> set[int]:
        addresses = {connection.client for connection in list(server.server_state.connections)}
        return {node for address, node in list(callers.items()) if address in addresses}

    async def note_caller(request: Request) -> None:
        # This runs after the middleware has checked the node's signature.
        if request.client and (node := getattr(request.state.protobuf_request, "node", None)):
            callers[request.client] = node.node_id

    app.include_router(router, dependencies=[Depends(note_caller)])
    certificate, key = tls or (None, None)
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        ws="none",
        log_config=None,
        log_level="critical",
        timeout_keep_alive=int(FOREVER),  # an open connection tells a paused site from a dead one
        timeout_graceful_shutdown=1,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        cause = f"not a PEM certificate with the key {key}: {one_line(error)}"
        raise DassError(f"{certificate}: {cause}") from error
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise DassError(f"cannot listen on {host} port {port}: {one_line(error)}") from error
    # asyncio sets this only on sockets that it creates. Without it, each request waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener:
        port = listener.getsockname()[1]
        thread.start()
        grid.listener, grid.state.connected = thread, connected
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()
