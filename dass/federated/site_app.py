"""A site as a Flower ClientApp. Its replies are all that leaves the site."""

import time

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from dass.devices import exclusive_generators
from dass.federated import messages
from dass.federated.messages import note_of, pack, tensors_of
from dass.federated.site import Site
from dass.progress import Monitor


def site_app(site: Site, monitor: Monitor) -> ClientApp:
    app = ClientApp()

    @app.query("greeting")
    def introduce(message: Message, context: Context) -> Message:
        data, config = site.data, note_of(message, messages.Greeting).config
        stats, schema = data.channel_stats(config), data.schema.without_paths()
        note = messages.Introduction(
            site.name, site.labelled, schema, len(data), stats.frames if stats else 0
        )
        arrays = {"mean": stats.mean, "variance": stats.variance} if stats else {}
        content = pack(note, moments={k: torch.from_numpy(v) for k, v in arrays.items()})
        return Message(content, reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        task, weights = note_of(message, messages.Assignment), tensors_of(message, "weights")
        with exclusive_generators(site.device):
            trainer = site.trainer(task.plan, tensors_of(message, "normalization"))
            start = time.perf_counter()
            loss = trainer.train(weights, task.number, task.name)
            seconds = time.perf_counter() - start
        monitor.noted(f"round {task.number}/{task.plan.config.rounds}  loss {loss:.3f}")
        metrics = {messages.EXAMPLES: len(site.data), "loss": loss, "seconds": seconds}
        note = messages.Update(task.plan.classes)
        return Message(pack(note, metrics, weights=trainer.network.state_dict()), reply_to=message)

    @app.query("farewell")
    def leave(message: Message, context: Context) -> Message:
        return Message(RecordDict(), reply_to=message)

    return app


def answer(app: ClientApp, message: Message) -> Message:
    metadata = message.metadata
    return app(message, Context(metadata.run_id, metadata.dst_node_id, {}, RecordDict(), {}))
