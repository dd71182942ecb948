"""A site's end of Flower's Fleet API."""

import ssl
import threading
import time
from contextlib import suppress
from typing import Self

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.date import now
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

# The errors that occur after a pause, or if the server is down or has given up on a round.
LOST = (httpx.HTTPError, ObjectPullError, ObjectPushError)
REQUEST_SECONDS = 60.0
_POLL_SECONDS = 0.2


class AwakeClock:
    """Counts the seconds for which this process runs. A gap between ticks is cut short."""

    def __init__(self, longest_step: float) -> None:
        self.longest_step, self.seconds, self._last = longest_step, 0.0, now()

    def tick(self) -> float:
        """Advances `seconds`, and returns the whole time since the last tick."""
        last, self._last = self._last, now()
        gap = (self._last - last).total_seconds()
        self.seconds += min(max(gap, 0), self.longest_step)
        return gap


class Connection:
    """Fetches messages from the server and sends the replies.

    `flower-supernode` runs whatever code the server sends, in a new process for each message. This
    class fetches only messages, so the site's data stays loaded and only installed code sees it.
    Without a `key` it registers a new one, which only a server without TLS allows.
    """

    def __init__(
        self, address: str, tls: ssl.SSLContext | None, key: ec.EllipticCurvePrivateKey | None
    ) -> None:
        self.registers, key = key is None, key or generate_key_pairs()[0]
        self.public_key = public_key_to_bytes(key.public_key())
        self.client = FleetHttpClient(
            f"{'https' if tls else 'http'}://{address}",
            interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
            verify=False,
        )
        # Flower's client follows redirects, and would send unencrypted weights to an HTTP_PROXY.
        self.client.close()
        self.client._client = httpx.Client(
            verify=tls or False,
            timeout=REQUEST_SECONDS,
            trust_env=bool(tls),
            # An open connection tells the server that this site is alive, even while it is paused.
            limits=httpx.Limits(keepalive_expiry=None),
        )
        self.node, self.closed = Node(), threading.Event()
        self.heart = threading.Thread(target=self._keep_beating, daemon=True)
        self.is_lost = True

    def __enter__(self) -> Self:
        self.heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closed.set()
        with self.client, suppress(httpx.HTTPError):
            if not self.is_lost:
                self.heart.join()
                self.client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self.node.node_id))

    def connect(self) -> None:
        """Goes on as the same node if the server still knows it, and otherwise joins anew."""
        if not self._beat():
            # The key may be registered already, by an attempt whose answer was lost.
            with suppress(httpx.HTTPStatusError):
                if self.registers:
                    key = self.public_key
                    self.client.RegisterNode(fleet.RegisterNodeFleetRequest(public_key=key))
            request = fleet.ActivateNodeRequest(
                public_key=self.public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
            )
            self.node = Node(node_id=self.client.ActivateNode(request).node_id)
        self.is_lost = False

    def receive(self) -> Message:
        """Waits for the next message."""
        request = fleet.PullMessagesRequest(node=self.node)
        while not (response := self.client.PullMessages(request)).messages_list:
            time.sleep(_POLL_SECONDS)
        metadata, client = message_from_proto(response.messages_list[0]).metadata, self.client
        whole = pull_and_inflate_object_from_tree(
            response.message_object_trees[0],
            calls.make_pull_object_fn_protobuf(client.PullObject, self.node, metadata.run_id),
            lambda _: None,  # Without a confirmation, the server can send the message again.
            return_type=Message,
        )
        whole.metadata.__dict__["_message_id"] = metadata.message_id
        return whole

    def send(self, reply: Message) -> None:
        with no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            request = fleet.PushMessagesRequest(
                node=self.node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
            response = self.client.PushMessages(request)
            push = calls.make_push_object_fn_protobuf(
                self.client.PushObject, self.node, reply.metadata.run_id, response.session_id
            )
            wanted = set(response.objects_to_push)
            push_objects(get_all_nested_objects(reply), push, object_ids_to_push=wanted)

    def _beat(self) -> bool:
        """Sends a heartbeat, and returns whether the server knows this node."""
        request = SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        with suppress(httpx.HTTPStatusError):
            return bool(self.node.node_id) and self.client.SendNodeHeartbeat(request).success
        return False

    def _keep_beating(self) -> None:
        while not self.closed.wait(HEARTBEAT_MIN_INTERVAL / 2):
            with suppress(httpx.HTTPError):
                self._beat()
