"""Federated averaging over TLS: one server, and three sites that only dial out.

The task is to tell which of six spiral arms a point lies on. Each site has seen only two arms, so
none could learn it alone. It needs `pip install trustme`, for a throw-away certificate.
"""

from __future__ import annotations

import multiprocessing
import secrets
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import trustme
from torch import nn

import tensorpost as tp

ROUNDS = 60
ARMS_BY_SITE = {"north": [0, 1], "east": [2, 3], "south": [4, 5]}


@tp.register(name="example.Update")
@dataclass
class Update:
    weights: dict[str, torch.Tensor]
    examples: int


def new_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU(), nn.Linear(192, 6)
    )


def spiral(arms: list[int], count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.tensor(arms)[torch.randint(len(arms), (count,))]
    radius = 1 + 2 * torch.rand(count)
    angle = labels * torch.pi / 3 + 0.7 * radius + 0.08 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels


def run_site(url: str, token: str, authority: Path, arms: list[int]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(arms[0])
    model, (points, labels) = new_model(), spiral(arms, 300 + 30 * arms[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tp.connect(url, token=token, cafile=authority) as connection:
        for round_number in range(ROUNDS):
            connection.receive(round_number, into=model, timeout=120)
            for _ in range(3):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(points), labels).backward()
                optimizer.step()
            connection.send(Update(model.state_dict(), len(labels)), task_id=round_number)


def average_into(model: nn.Module, updates: list[Update]) -> None:
    """The updates are lazy: only a batch of one is in memory at a time."""
    total, weights = sum(update.examples for update in updates), model.state_dict()
    for tensor in weights.values():
        tensor.zero_()
    for update in updates:
        for batch in tp.iter_fetch(update.weights):
            for (name,), tensor in batch.items():
                weights[name].add_(tensor, alpha=update.examples / total)


def main() -> int:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, (points, labels) = new_model(), spiral(list(range(6)), 3000)
    tokens = {site: secrets.token_urlsafe() for site in ARMS_BY_SITE}
    with tempfile.TemporaryDirectory() as folder:
        authority, certificate, issuer = (
            Path(folder, "ca.pem"),
            Path(folder, "server.pem"),
            trustme.CA(),
        )
        issuer.cert_pem.write_to_path(authority)
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
        with tp.serve(token=tokens, certfile=certificate, uploads=True) as server:
            start = multiprocessing.get_context("spawn").Process
            sites = [
                start(
                    target=run_site, args=(server.url, tokens[site], authority, arms), daemon=True
                )
                for site, arms in ARMS_BY_SITE.items()
            ]
            for site in sites:
                site.start()
            for round_number in range(ROUNDS):
                outcomes = server.send(model.state_dict(), task_id=round_number).wait(timeout=120)
                reached = [site for site, error in outcomes.items() if error is None]
                average_into(
                    model, [server.receive(round_number, peer=s, lazy=True) for s in reached]
                )
                accuracy = (model(points).argmax(1) == labels).float().mean().item()
                if round_number % 10 == 0 or round_number == ROUNDS - 1:
                    print(f"round {round_number}: {len(reached)} sites, accuracy {accuracy:.3f}")
            for site in sites:
                site.join()
    return 0 if accuracy > 0.9 else 1


if __name__ == "__main__":
    sys.exit(main())
