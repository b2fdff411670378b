"""OPC UA service calls that stay within a server's operation limits (Part 5, 6.3.11)."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from asyncua import Client, ua

Operation = TypeVar("Operation")
Result = TypeVar("Result")

_MAX_BATCH_SIZE = 100
_SIZE_ERRORS = (
    ua.StatusCodes.BadTooManyOperations,
    ua.StatusCodes.BadRequestTooLarge,
    ua.StatusCodes.BadResponseTooLarge,
    ua.StatusCodes.BadEncodingLimitsExceeded,
)


async def read_batch_size(client: Client, limit_name: str) -> int:
    """Return the number of operations to send in one call, given a limit such as `MaxNodesPerBrowse`."""
    node_id = ua.NodeId(getattr(ua.ObjectIds, f"Server_ServerCapabilities_OperationLimits_{limit_name}"))
    try:
        limit = await client.get_node(node_id).read_value()
    except ua.UaStatusCodeError:  # The limits are optional.
        limit = None
    return min(limit, _MAX_BATCH_SIZE) if isinstance(limit, int) and limit > 0 else _MAX_BATCH_SIZE


async def call_in_batches(
    call: Callable[[list[Operation]], Awaitable[list[Result]]], operations: list[Operation], batch_size: int
) -> list[Result]:
    """Return the concatenated results of `call` on each batch. Halve a batch that is rejected for size."""
    results = []
    start = 0
    while batch := operations[start : start + batch_size]:
        try:
            results += await call(batch)
            start += len(batch)
        except ua.UaStatusCodeError as error:
            if error.code not in _SIZE_ERRORS or len(batch) == 1:
                raise
            batch_size = len(batch) // 2
    return results
