"""An ordinary training script, which knows nothing of tensorpost."""

import sys

import nvflare.client as flare
import torch
from net import Net

flare.init()
site = flare.get_site_name()
model = Net()
x = torch.randn(32, Net.WIDTH, generator=torch.Generator().manual_seed(int(site[-1])))
while flare.is_running():
    model.load_state_dict(flare.receive().params)
    model.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), x)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    with open(f"{sys.argv[1]}/{site}.losses", "a") as losses:
        losses.write(f"{loss.item().hex()}\n")
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": 1}))
