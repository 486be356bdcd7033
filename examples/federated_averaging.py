"""Federated averaging over TLS: each round takes the first 3 answers of 4 sites that only dial out.

The task is to tell which of six spiral arms a point lies on, and each site has seen only three.
West is slow, and south is killed halfway. `--quantize` sends the updates in 8 bits. It needs
`pip install trustme`, for a throw-away certificate.
"""

import argparse
import contextlib
import multiprocessing
import os
import secrets
import signal
import tempfile
import time

import torch
import trustme
from torch import nn

import tensorpost as tp

ROUNDS = 80
ARMS = {"north": [0, 1, 2], "east": [0, 3, 4], "south": [1, 3, 5], "west": [2, 4, 5]}


def new_model() -> nn.Module:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    hidden = nn.Linear(2, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(192, 6))


def spiral(arms: list[int], count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.tensor(arms)[torch.randint(len(arms), (count,))]
    radius = 1 + 2 * torch.rand(count)
    angle = labels * torch.pi / 3 + 0.7 * radius + 0.08 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels


def run_site(name: str, url: str, token: str, cafile: str, quantize: int | None) -> None:
    model, (points, labels) = new_model(), spiral(ARMS[name], 240)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    connection = tp.connect(url, token=token, cafile=cafile)
    while True:
        with contextlib.suppress(tp.ExpiredError):  # the round has ended without this site
            round_number, _ = connection.receive_next(into=model, timeout=120)
            for _ in range(3):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(points), labels).backward()
                optimizer.step()
            time.sleep(0.15 if name == "west" else 0)
            if name == "south" and int(round_number) >= ROUNDS // 2:
                os.kill(os.getpid(), signal.SIGTERM)
            connection.send(model.state_dict(), task_id=round_number, quantize=quantize)


def run_server(server: tp.Server) -> float:
    model, (points, labels) = new_model(), spiral(list(range(6)), 2000)
    for round_number in range(ROUNDS):
        server.send(model.state_dict(), task_id=round_number)
        updates = dict(server.collect(round_number, count=3, deadline=120))
        server.close_task(round_number)  # a late site is told, and goes on to the next round
        for key, weight in model.state_dict().items():
            weight.copy_(torch.stack([update[key] for update in updates.values()]).mean(0))
        accuracy = float((model(points).argmax(1) == labels).float().mean())
        if round_number % 10 == 9:
            print(f"round {round_number}: {' '.join(sorted(updates))}, accuracy {accuracy:.3f}")
    return accuracy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", type=int, nargs="?", const=8, metavar="BITS")
    quantize, issuer = parser.parse_args().quantize, trustme.CA()
    tokens = {name: secrets.token_urlsafe() for name in ARMS}
    with tempfile.TemporaryDirectory() as folder:
        cafile, certfile = f"{folder}/ca.pem", f"{folder}/server.pem"
        issuer.cert_pem.write_to_path(cafile)
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certfile)
        with tp.serve(token=tokens, certfile=certfile, uploads=True) as server:
            spawn = multiprocessing.get_context("spawn")
            for name, token in tokens.items():
                arguments = name, server.url, token, cafile, quantize
                spawn.Process(target=run_site, args=arguments, daemon=True).start()
            return 0 if run_server(server) > 0.9 else 1


if __name__ == "__main__":
    raise SystemExit(main())
