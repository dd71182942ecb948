"""The server's end of Flower's Fleet API, and its in-memory store of nodes and messages."""

import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from flwr.app import Error, Message
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import NoObjectInStoreError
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


class LinkGrid(InMemoryGrid):
    """Flower's store of nodes and messages, kept in this process for one run."""

    def __init__(self) -> None:
        _, self.factory = get_objectstore_linkstate_factories(
            FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager()
        )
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


class FleetGrid(LinkGrid):
    """A grid for remote sites. A message's content travels separately, as objects in a store."""

    def __init__(self) -> None:
        super().__init__()
        self.store = self.state.object_store
        self.state.claim_task(self.task_id)
        self.state.activate_task(self.task_id)
        # Replies whose content is still arriving, keyed by the ID of the message that they answer.
        self._arriving: dict[str, Message] = {}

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
        # Flower ends a run after a minute without a heartbeat.
        self.state.acknowledge_task_heartbeat(self.task_id)
        wanted, replies = set(message_ids), []
        for reply in super().pull_messages(wanted - self._arriving.keys()):
            self._arriving[reply.metadata.reply_to_message_id] = reply
        for question in wanted & self._arriving.keys():
            if whole := self._completed(self._arriving[question]):
                self.store.delete(self._arriving.pop(question).metadata.message_id)
                self.store.delete(question)
                replies.append(whole)
        return replies

    def _completed(self, reply: Message) -> Message | None:
        metadata = reply.metadata
        deadline = metadata.created_at + metadata.ttl
        if reply.has_error():
            return reply
        try:
            tree = self.store.get_object_tree(metadata.message_id)
            ids = [node.object_id for node in iterate_object_tree(tree)]
            contents = {identifier: self.store.get(identifier) or b"" for identifier in ids}
            if all(contents.values()):
                whole = inflate_object_from_contents(metadata.message_id, contents)
                if isinstance(whole, Message):
                    # Use the metadata that Flower has verified, not the copy inside the upload.
                    return make_message(metadata, whole.content)
            elif metadata.src_node_id in self.get_node_ids() and time.time() < deadline:
                return None
        except (NoObjectInStoreError, ValueError, LookupError, TypeError):
            pass
        error = Error(ErrorCode.MESSAGE_UNAVAILABLE, "the reply did not arrive whole")
        return make_message(metadata, error=error)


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
    app.include_router(router)
    certificate, key = tls or (None, None)
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        ws="none",
        log_config=None,
        log_level="critical",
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
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()
