"""Training steps that are replayed as one CUDA graph each: batch, forward, backward and optimizer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wcnn.networks.base import disable_autocast
from wcnn.training.sampling.batch_samplers import BatchPlan, StepGroup

log = logging.getLogger(__name__)

WARM_UP_STEP_COUNT = 2  # Eager steps in which libraries create their handles and torch.compile compiles.
VERIFIED_STEP_COUNT = 3
# Relative L2 errors. They allow for bfloat16 and nondeterministic reductions, whose noise Adam amplifies.
GRADIENT_TOLERANCE = 0.02
UPDATE_TOLERANCE = 0.2


@contextmanager
def _override_options(optimizer: Optimizer, **options: Any) -> Iterator[None]:
    """Set options of the optimizer's only parameter group within the block."""
    (group,) = optimizer.param_groups
    saved = {name: group[name] for name in options}
    group.update(options)
    try:
        yield
    finally:
        group.update(saved)


class TrainingStep:
    """One optimizer step that reads all its inputs from device tensors, and so can be captured.

    It never synchronizes with the host, and no shape depends on a value.

    Args:
        module: The owner of the parameters and buffers.
        compute_loss: Maps `(windows, targets)` to a scalar.
        optimizer: A fused optimizer, which accepts a tensor as its learning rate, with one parameter group.
        gradient_clip: The maximum gradient norm, if any.
        group: The longest group of steps. It sets the sizes of `plan`.

    Attributes:
        plan: The random choices of the current group's batches.
        index: The step of `plan` that the next call takes.
        loss_sum: The sum of the losses since `start_group`.
    """

    def __init__(
        self,
        module: nn.Module,
        compute_loss: Callable[[Tensor, Tensor], Tensor],
        optimizer: Optimizer,
        gradient_clip: float | None,
        group: StepGroup,
    ) -> None:
        self.module = module
        self.compute_loss = compute_loss
        self.optimizer = optimizer
        self.gradient_clip = gradient_clip
        self.load_batch = group.load_batch
        self.device = next(module.parameters()).device
        self.plan = BatchPlan(*map(torch.zeros_like, group.plan))
        self.index = self.plan.starts.new_zeros(1)
        self.learning_rate = torch.zeros((), device=self.device)
        self.loss_sum = torch.zeros((), device=self.device)

    def start_group(self, plan: BatchPlan) -> None:
        """Copy a group's `plan` into place, and rewind to its first step."""
        for buffer, tensor in zip(self.plan, plan):
            buffer[: len(tensor)] = tensor
        self.index.zero_()
        self.loss_sum.zero_()

    def __call__(self) -> None:
        device_type = self.device.type
        with disable_autocast(self.index.device):
            batch = self.load_batch(BatchPlan(*(part.index_select(0, self.index)[0] for part in self.plan)))
        self.optimizer.zero_grad()
        # Autocast's cache would keep the weights of the first step for all steps of the enclosing block.
        with torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type), cache_enabled=False):
            loss = self.compute_loss(*(tensor.to(self.device) for tensor in batch))
        with disable_autocast(self.device), _override_options(self.optimizer, lr=self.learning_rate):
            loss.backward()
            if self.gradient_clip:
                nn.utils.clip_grad_norm_(self.module.parameters(), self.gradient_clip)
            self.optimizer.step()
        self.loss_sum += loss.detach()
        self.index += 1

    def get_gradients(self) -> list[Tensor]:
        """Return the gradients of the last call."""
        return [parameter.grad for parameter in self.module.parameters() if parameter.grad is not None]

    def get_state(self) -> list[Tensor]:
        """Return the tensors that a call changes in place, beginning with the parameters."""
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        tensors = [*self.module.parameters(), *self.module.buffers(), *moments, self.index, self.loss_sum]
        return [tensor.detach() for tensor in tensors]


class StepRunner:
    """Runs groups of `step`, by replaying a CUDA graph if the module and the training rows are on a GPU.

    The first replays, and the first after each `request_verification`, are compared with an eager step. After
    a mismatch or a capture error every step runs eagerly.

    `torch.cuda.make_graphed_callables` and the mode `reduce-overhead` of `torch.compile` replay each pass
    through autograd, and leave the batch and the optimizer to the host.
    """

    def __init__(self, step: TrainingStep) -> None:
        self.step = step
        self._step_count = 0
        self._pending_verification_count = VERIFIED_STEP_COUNT
        self._graph: torch.cuda.CUDAGraph | None = None

    def request_verification(self) -> None:
        """Compare the next replay with an eager step, to detect Python state that the graph has frozen."""
        self._pending_verification_count = max(1, self._pending_verification_count)

    def run_group(self, plan: BatchPlan, schedule: LRScheduler | None) -> Tensor:
        """Take the steps of `plan`, with a step of `schedule` after each. Return their mean loss."""
        step = self.step
        step.start_group(plan)
        for _ in plan.targets:
            step.learning_rate.fill_(step.optimizer.param_groups[0]["lr"])
            if self._step_count == WARM_UP_STEP_COUNT and step.index.is_cuda:
                self._capture()
            self._step_count += 1
            if self._graph is None:
                step()
            elif self._pending_verification_count:
                self._pending_verification_count -= 1
                self._verify(self._graph)
            else:
                self._graph.replay()
            if schedule is not None:
                schedule.step()
        return step.loss_sum / len(plan.targets)

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        # cuBLAS has a workspace for each stream, which graphs that run concurrently must not share.
        capture_stream = None if stream == torch.cuda.default_stream() else stream
        if capture_stream is not None:
            # Another thread's Trainer frees all workspaces when it starts or ends. After this call the graph
            # allocates its own in its private pool, which keeps the memory.
            torch._C._cuda_clearCublasWorkspaces()
        try:
            with (
                torch.cuda.stream(stream),
                torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"),
                _override_options(self.step.optimizer, capturable=True),
            ):
                # A synchronization inside a capture leaves the generator unusable, so it must raise first.
                debug_mode = torch.cuda.get_sync_debug_mode()
                torch.cuda.set_sync_debug_mode("error")
                try:
                    self.step()
                finally:
                    torch.cuda.set_sync_debug_mode(debug_mode)
        except RuntimeError as error:
            self._discard_graph(f"the capture failed ({str(error).splitlines()[0]})")
        else:
            self._graph = graph
            self._graph_gradients = self.step.get_gradients()

    def _verify(self, graph: torch.cuda.CUDAGraph) -> None:
        """Replay the graph, undo that, and take the same step eagerly. Discard the graph if they differ."""
        state = self.step.get_state()
        initial_state = [tensor.clone() for tensor in state]
        parameters = state[: len(list(self.step.module.parameters()))]

        def compute_updates() -> list[Tensor]:
            return [parameter - initial for parameter, initial in zip(parameters, initial_state)]

        with torch.random.fork_rng([self.step.device] if self.step.index.is_cuda else []):
            graph.replay()
        replayed_updates = compute_updates()
        for tensor, initial in zip(state, initial_state):
            tensor.copy_(initial)
        self.step()
        if not (
            _are_close(self._graph_gradients, self.step.get_gradients(), GRADIENT_TOLERANCE)
            and _are_close(replayed_updates, compute_updates(), UPDATE_TOLERANCE)
        ):
            self._discard_graph("a replay differed from the eager step")

    def _discard_graph(self, reason: str) -> None:
        self._graph = None
        log.warning("Training continues without a CUDA graph: %s.", reason)


def _are_close(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return False
    error = nn.utils.get_total_norm([left - right for left, right in zip(actual, expected)])
    return bool(error <= tolerance * nn.utils.get_total_norm(expected))
