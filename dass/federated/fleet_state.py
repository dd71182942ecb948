"""The server's store of remote sites and their messages, which outlasts a pause at either end.

Flower times everything by the wall clock, so a pause would pass all of its deadlines at once:

- The run's heartbeat and the messages' lifetimes are turned off. `Roster.ask` times a round.
- A node's heartbeats are timed here instead, and only while the server runs.
- An upload expires after three idle minutes, a signed request after five, and a site gives up on a
  request after one. The site then connects again, gets the same message and repeats its reply.
"""

from collections.abc import Callable, Iterable

from flwr.app import Message
from flwr.common.constant import HEARTBEAT_INTERVAL_INF, HEARTBEAT_MIN_INTERVAL
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.object_store import NoObjectInStoreError, ObjectStore
from flwr.superlink.federation import FederationManager

from dass.federated.connection import REQUEST_SECONDS, AwakeClock

_SILENCE_SECONDS = 2.0 * HEARTBEAT_MIN_INTERVAL


class FleetState(InMemoryLinkState):
    """A node is gone once it has had neither a heartbeat nor an open connection for 20 seconds.

    A paused process keeps its connections open, and those of a dead process are closed.
    """

    def __init__(self, federation: FederationManager, store: ObjectStore) -> None:
        super().__init__(federation, store)
        # Flower takes these two locks in both orders when an upload expires, which can deadlock.
        self._lock_object_push_sessions = self.lock
        self.clock = AwakeClock(longest_step=1.0)
        # The listener sets this. It returns the nodes that have an open connection.
        self.connected: Callable[[], Iterable[int]] = set
        self._last_beat: dict[int, float] = {}
        self._gone_at: dict[int, float] = {}

    def tick(self) -> None:
        """Advances the clock, and deactivates the nodes that are gone."""
        connected = set(self.connected())
        with self.lock:
            # After a pause, a site may first have to give up on a request that was lost.
            was_paused = self.clock.tick() > _SILENCE_SECONDS
            for node in list(self._gone_at):
                if was_paused or node in connected:
                    self._keep(node, REQUEST_SECONDS if was_paused else 0)
                elif self._gone_at[node] < self.clock.seconds:
                    self.deactivate_node(node)

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        with self.lock:
            if super().activate_node(node_id, HEARTBEAT_INTERVAL_INF):
                return self.acknowledge_node_heartbeat(node_id, heartbeat_interval)
            # A machine that lost power has closed no connection. Its next attempt will succeed.
            if self._last_beat.get(node_id, 0) + _SILENCE_SECONDS < self.clock.seconds:
                self.deactivate_node(node_id)
            return False

    def deactivate_node(self, node_id: int) -> bool:
        with self.lock:
            self._gone_at.pop(node_id, None)
            # The next process with this key must not get these messages, such as a refusal.
            self.withdraw(self._unanswered(node_id))
            return super().deactivate_node(node_id)

    def acknowledge_node_heartbeat(self, node_id: int, heartbeat_interval: float) -> bool:
        with self.lock:
            self._last_beat[node_id] = self.clock.seconds
            self._keep(node_id)
            return super().acknowledge_node_heartbeat(node_id, HEARTBEAT_INTERVAL_INF)

    def get_message_ins(
        self, node_id: int, limit: int | None, *, run_id: int | None = None
    ) -> list[Message]:
        """A site asks only when it is idle, so it gets any unanswered message again."""
        with self.lock:
            for question in self._unanswered(node_id):
                self.message_ins_store[question].metadata.delivered_at = ""
            return super().get_message_ins(node_id, limit, run_id=run_id)

    def withdraw(self, questions: Iterable[str]) -> None:
        """Deletes these messages, any replies to them, and the objects of both."""
        with self.lock:
            for question in questions:
                self.object_store.delete(self.message_ins_id_to_message_res_id.get(question, ""))
                self.object_store.delete(question)
                self.delete_messages({question})

    def whole_reply(self, question: str) -> tuple[Message, dict[str, bytes]] | None:
        """The reply to a message and its objects, once they have all arrived."""
        reply = self.message_res_store.get(self.message_ins_id_to_message_res_id.get(question, ""))
        if reply is None:
            return None
        try:
            tree = self.object_store.get_object_tree(reply.metadata.message_id)
        except NoObjectInStoreError:
            return None
        ids = [node.object_id for node in iterate_object_tree(tree)]
        objects = {identifier: self.object_store.get(identifier) or b"" for identifier in ids}
        return (reply, objects) if all(objects.values()) else None

    def _unanswered(self, node: int) -> list[str]:
        return [
            question
            for question, message in self.message_ins_store.items()
            if message.metadata.dst_node_id == node and not self.whole_reply(question)
        ]

    def _keep(self, node: int, grace: float = 0) -> None:
        until = self.clock.seconds + _SILENCE_SECONDS + grace
        self._gone_at[node] = max(self._gone_at.get(node, 0), until)
