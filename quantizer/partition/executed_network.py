"""A network whose outputs come from another executor, such as a file in its runtime."""

from typing import Any

from torch import nn

from quantizer.graph.batching import RunFunction
from quantizer.graph.network import Network
from quantizer.graph.signature import Call


class ExecutedNetwork(nn.Module):
    """Is called like `network`, and maps the flat inputs to the flat outputs with `executor`."""

    def __init__(self, network: Network, executor: RunFunction) -> None:
        super().__init__()
        self.network, self.executor, self.signature = network, executor, network.signature

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network.execute(Call(args, kwargs), self.executor)


Subgraph = Network | ExecutedNetwork
