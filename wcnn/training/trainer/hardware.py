"""The device, precision and batch size that a config resolves to on this machine."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from wcnn.config import Config, TrainerConfig
from wcnn.errors import WcnnError
from wcnn.networks.devices import CPU
from wcnn.training.modules import StageModule

# Smaller networks are bound by kernel launches, which CUDA graphs speed up and half precision does not.
MIXED_PRECISION_PARAMETER_COUNT = 10**7
# What grouped steps honor. They call no per-step hook, and Lightning counts a group as one batch.
_GROUPED_STEP_OVERRIDES = {"compute_loss"}
_GROUPED_STEP_ARGUMENTS = {"max_epochs", "min_epochs", "max_time", "enable_model_summary", "benchmark"}


def get_training_device(settings: TrainerConfig) -> torch.device:
    """Return the current CUDA device or the CPU. Raise `WcnnError` if a requested GPU is absent."""
    on_gpu = settings.accelerator != "cpu" and torch.cuda.is_available()
    if settings.accelerator == "gpu" and not on_gpu:
        raise WcnnError(
            "No CUDA GPU is available. Install a CUDA build of torch, or set trainer.accelerator=cpu."
        )
    if not on_gpu:
        return CPU
    if settings.devices > (gpu_count := torch.cuda.device_count()):
        raise WcnnError(f"trainer.devices is {settings.devices}, but there are {gpu_count} GPUs. Lower it.")
    return torch.device("cuda", torch.cuda.current_device())


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU's random generator, and CUDA's only if `device` is a GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


@contextmanager
def fork_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Apply `seed_generators` within the block, and restore the caller's random state after it."""
    with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
        seed_generators(seed, device)
        yield


def _has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def select_precision(
    settings: TrainerConfig, device: torch.device, parameter_count: int
) -> Literal["32-true", "bf16-mixed", "16-mixed"]:
    """Return Lightning's `precision` argument for a network with `parameter_count` parameters."""
    if settings.precision != "auto":
        return settings.precision
    is_large = parameter_count > MIXED_PRECISION_PARAMETER_COUNT
    return "bf16-mixed" if is_large and _has_bfloat16(device) else "32-true"


def supports_grouped_steps(settings: TrainerConfig, module: StageModule) -> bool:
    """Return whether `module.group_steps` would bypass no override, user callback or Trainer argument."""
    subclasses = [base for base in type(module).__mro__ if base not in StageModule.__mro__]
    names = {name for subclass in subclasses for name in vars(subclass) if not name.startswith("__")}
    overrides = {name for name in names if callable(getattr(StageModule, name, None))}
    has_trainer_changes = settings.callbacks or settings.arguments.keys() - _GROUPED_STEP_ARGUMENTS
    return overrides <= _GROUPED_STEP_OVERRIDES and module.automatic_optimization and not has_trainer_changes


def uses_cuda_graph(settings: TrainerConfig, device: torch.device, module: StageModule) -> bool:
    """Return whether steps are replayed as CUDA graphs. DDP and float16's loss scaler need eager steps."""
    is_supported = device.type == "cuda" and settings.processes == 1 and settings.precision != "16-mixed"
    return settings.cuda_graph and is_supported and supports_grouped_steps(settings, module)


def scale_batch_to_devices(config: Config, stage: str) -> Config:
    """Return `config` with the `batch_size`, `steps` and `learning_rate` of `stage` scaled to all devices.

    Each device gets a full batch, since a partial one would be bound by kernel launches. An epoch keeps its
    number of windows. The learning rate grows with the square root of the batch size, which preserves the
    noise of Adam's steps (Malladi et al. 2022).
    """
    world_size = config.trainer.processes
    if world_size == 1 or not config.trainer.scale_batch:
        return config
    settings = getattr(config.model, stage)
    scaled = {
        "batch_size": settings.batch_size * world_size,
        "steps": math.ceil(settings.steps / world_size),
        "learning_rate": settings.learning_rate * math.sqrt(world_size),
    }
    return config.with_defaults({f"model.{stage}": scaled})
