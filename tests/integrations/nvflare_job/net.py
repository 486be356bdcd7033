import torch
from nvflare.apis.dxo import from_shareable
from nvflare.apis.filter import Filter


class Net(torch.nn.Module):
    WIDTH = 1200  # more than one piece

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(self.WIDTH, self.WIDTH)

    def forward(self, x):
        return self.layer(x)


class Halve(Filter):
    """Like a privacy filter, it needs the arrays themselves."""

    def process(self, shareable, fl_ctx):
        dxo = from_shareable(shareable)
        dxo.data = {**dxo.data, "layer.bias": dxo.data["layer.bias"] / 2}
        return dxo.update_shareable(shareable)
