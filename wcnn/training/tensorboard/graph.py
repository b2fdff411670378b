"""The stages' networks in TensorBoard's Graphs tab."""

import io
import logging
import warnings
from contextlib import redirect_stdout

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from wcnn.config import STAGES
from wcnn.networks import Cascade

log = logging.getLogger(__name__)


class Stages(nn.ModuleDict):
    """Calls each stage's network. `Cascade` calls `forward_rows`, which leaves no scope in a trace."""

    def forward(self, windows: Tensor) -> tuple[Tensor, ...]:
        return tuple(network(windows) for network in self.values())


def log_graph(writer: SummaryWriter, cascade: Cascade) -> None:
    """Log the traced networks of a cascade on the CPU, or a message if they cannot be traced."""
    networks = {stage: getattr(cascade, stage) for stage in STAGES if getattr(cascade, stage) is not None}
    windows = torch.zeros(2, *cascade.shape)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), torch.no_grad():
            # `add_graph` would trace twice, to compare the results.
            writer.add_graph(torch.jit.trace(Stages(networks).eval(), windows, check_trace=False), windows)
    except Exception as error:  # A user's network can raise anything.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        log.warning("TensorBoard has no graph of this run, since torch.jit.trace failed: %s", cause)
