"""Flower's store of nodes and messages, in this process, for one run."""

from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.config_loader import get_objectstore_linkstate_factories
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid


class LinkGrid(InMemoryGrid):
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
