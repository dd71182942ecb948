"""Tracks the sites that take part, which may join, leave and rejoin at any time."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from flwr.app import Message, RecordDict

from dass.data.classes import ClassNames, clean_name
from dass.data.limits import MAX_CHANNELS
from dass.data.partial_labels import class_names
from dass.errors import DassError
from dass.federated import messages
from dass.federated.fleet import FOREVER, LinkGrid
from dass.federated.messages import Greeting, pack
from dass.federated.site_data import FeatureSchema
from dass.inference.inputs import ChannelStats
from dass.progress import Monitor

_POLL_SECONDS = 0.05
_FAREWELL_SECONDS = 10.0


@dataclass(frozen=True)
class Member:
    node: int
    name: str
    labelled: list[str]
    examples: int
    stats: ChannelStats | None


class Roster:
    def __init__(
        self,
        grid: LinkGrid,
        greeting: Greeting,
        schema: FeatureSchema | None,
        names: Mapping[int, str],
        monitor: Monitor,
    ) -> None:
        """Without a `schema`, the first site sets it. `names` names the nodes that have keys."""
        self.grid, self.greeting, self.schema, self.names = grid, greeting, schema, names
        self.monitor, self.members = monitor, dict[int, Member]()
        self._greeted: dict[str, int] = {}  # nodes, by the ID of their unanswered greeting
        self._waiting: dict[int, Member] = {}  # sites whose name is still taken
        self._refused: dict[str, int] = {}  # nodes, by the ID of their refusal
        self._refusal = ""  # why the last of those was refused

    def gather(self, count: int) -> list[Member]:
        """Waits until at least `count` sites have joined, and returns all, sorted by name."""
        self._refresh()
        if len(self.members) < count:
            if not self.grid.takes_newcomers:
                raise DassError(f"a simulated site is refused: {self._refusal}")
            self.monitor.noted(f"Waiting for sites: {len(self.members)} of {count} are here.")
        while len(self.members) < count:
            time.sleep(_POLL_SECONDS)
            self._refresh()
        return sorted(self.members.values(), key=lambda member: member.name)

    def ask(
        self, kind: str, contents: Mapping[int, RecordDict], seconds: float
    ) -> dict[int, Message]:
        """Returns the replies that come within `seconds`, not counting pauses of this process.

        A node that is gone gets an error reply.
        """
        deadline = self.grid.clock.seconds + seconds
        pending, replies = self._send(kind, contents), {}
        while True:
            for reply in self.grid.pull_messages(list(pending)):
                replies[pending.pop(reply.metadata.reply_to_message_id)] = reply
            if not pending or self.grid.clock.seconds > deadline:
                self.grid.withdraw(pending)
                return replies
            time.sleep(_POLL_SECONDS)

    def drop(self, member: Member) -> None:
        """Removes a site until it answers a new greeting."""
        del self.members[member.node]

    def dismiss(self) -> None:
        """Tells every node that training is over, and waits only for the members' replies."""
        farewell, others = messages.Farewell(None), {*self.grid.get_node_ids()} - {*self.members}
        self._send(messages.FAREWELL, {node: pack(farewell) for node in others})
        contents = {node: pack(farewell) for node in self.members}
        self.ask(messages.FAREWELL, contents, _FAREWELL_SECONDS)

    def _send(self, kind: str, contents: Mapping[int, RecordDict]) -> dict[str, int]:
        sent = {}
        for node, content in contents.items():
            for identifier in self.grid.push_messages([Message(content, node, kind, ttl=FOREVER)]):
                sent[identifier] = node
        return sent

    def _refresh(self) -> None:
        online = set(self.grid.get_node_ids())
        # Leaving withdraws a refusal. A site may be back before this poll sees that it was gone.
        self._refused = {m: node for m, node in self._refused.items() if self.grid.holds(m)}
        self._waiting = {node: m for node, m in self._waiting.items() if node in online}
        for node in self.members.keys() - online:
            self.monitor.noted(f"Site {self.members.pop(node).name} has left.")
        known = {*self.members, *self._greeted.values(), *self._waiting, *self._refused.values()}
        greetings = {node: pack(self.greeting) for node in online - known}
        self._greeted |= self._send(messages.GREETING, greetings)
        for reply in self.grid.pull_messages(list(self._greeted)):
            node = self._greeted.pop(reply.metadata.reply_to_message_id)
            if not reply.has_error():
                self._admit(node, reply)
        for member in list(self._waiting.values()):
            if not _has_name(self.members.values(), member.name):
                self.members[member.node] = self._waiting.pop(member.node)
                labels = f"labels {', '.join(member.labelled)}. Examples: {member.examples}"
                self.monitor.noted(f"Site {member.name} {labels}.")

    def _admit(self, node: int, reply: Message) -> None:
        name = self.names.get(node, "")
        try:
            site = messages.note_of(reply, messages.Introduction)
            name = name or clean_name(site.name)
            schema = self._schema_with(site.form.without_paths())
            member = Member(node, name, self._labelled(site), site.examples, None)
            if self.greeting.config.recipe().standardize:
                member = replace(member, stats=messages.channel_stats_of(reply, site, schema))
        except DassError as error:
            self.monitor.failed(f"site {name or node} is refused: {error}")
            self._refusal = str(error)
            farewell = pack(messages.Farewell(str(error)))
            self._refused |= self._send(messages.FAREWELL, {node: farewell})
            return
        if _has_name([*self.members.values(), *self._waiting.values()], name):
            self.monitor.failed(f"a second site is called {name}; it waits until the first is gone")
        self.schema, self._waiting[node] = schema, member

    def _schema_with(self, schema: FeatureSchema) -> FeatureSchema:
        config = self.greeting.config
        if schema.images != config.takes_images:
            raise DassError(
                f"it has {'images' if schema.images else 'videos'}, which the model {config.model} "
                "does not take"
            )
        if not 0 < schema.channels <= MAX_CHANNELS:
            raise DassError(f"its data has {schema.channels} channels, not 1 to {MAX_CHANNELS:,}")
        return (self.schema or schema).merged_with(schema)

    def _labelled(self, site: messages.Introduction) -> list[str]:
        if not site.examples or not site.labelled:
            raise DassError("it has no examples, or labels no class")
        classes = ClassNames(self.greeting.classes, "the server's classes")
        return class_names(site.labelled, classes, "--labelled")


def _has_name(members: Iterable[Member], name: str) -> bool:
    return any(member.name == name for member in members)
