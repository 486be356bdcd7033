"""Each process notes what it saw in the folder $RESULTS."""

import os
from pathlib import Path

import torch
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import tensorpost as tp
from tensorpost.integrations import flower

RESULTS = Path(os.environ["RESULTS"])


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(256, 256, dtype=torch.bfloat16)


def note_sizes(message, context, call_next):
    """Outside our mod, it sees what travels."""
    name = f"sizes-{message.content['config']['server-round']}-{context.node_config['site']}"
    received = message.content["arrays"].count_bytes()
    reply = call_next(message, context)
    tp.save([received, reply.content["arrays"].count_bytes()], RESULTS / name)
    return reply


client = ClientApp(mods=[note_sizes, flower.Mod(quantize=int(os.environ.get("BITS", 0)) or None)])
server = ServerApp()


@client.train()
def train(message, context):
    site, model = context.node_config["site"], new_model()
    received = message.content["arrays"].to_torch_state_dict()
    model.load_state_dict(received)
    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(site)).bfloat16()
    loss = torch.nn.functional.mse_loss(model(x), x)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    name = f"site-{message.content['config']['server-round']}-{site}"
    tp.save({"received": received, "sent": model.state_dict()}, RESULTS / name)
    metrics = MetricRecord({"num-examples": 64, "loss": loss.item()})
    content = RecordDict({"arrays": flower.array_record(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    strategy = flower.Strategy(FedAvg(fraction_evaluate=0))
    result = strategy.start(grid, flower.array_record(new_model().state_dict()), num_rounds=2)
    losses = [metrics["loss"] for metrics in result.train_metrics_clientapp.values()]
    tp.save({"model": result.arrays.to_torch_state_dict(), "losses": losses}, RESULTS / "server")
