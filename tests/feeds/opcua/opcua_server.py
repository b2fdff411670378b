"""An asyncua server for the tests, run as a subprocess: `opcua_server.py PORT NAMES [CERTIFICATES]`.

Each line of its input is JSON: a list of writes, each [name, value, time, status], or an object that replaces
`BEHAVIOR`. It replies to each line with the number of requests that it has rejected for their size.
"""

import asyncio
import json
import logging
import sys
from datetime import UTC, datetime

from asyncua import Server, ua
from asyncua.common.utils import ServiceError
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.server.internal_session import InternalSession
from asyncua.server.internal_subscription import InternalSubscription

# What the specification allows a server or a network to do, and asyncua's server does not do by itself.
BEHAVIOR = {}
LIMITS = "Server_ServerCapabilities_OperationLimits_"
rejected_requests = []


def limit_operations(service, operations):
    async def call_service(session, parameters):
        if len(getattr(parameters, operations)) > BEHAVIOR.get("max_operations", 10_000):
            rejected_requests.append(parameters)
            raise ServiceError(ua.StatusCodes.BadTooManyOperations)
        results = await service(session, parameters)
        if operations == "ItemsToCreate" and "last_item_status" in BEHAVIOR:
            results[-1].StatusCode = ua.StatusCode(getattr(ua.StatusCodes, BEHAVIOR["last_item_status"]))
        return results

    return call_service


def pop_publish_result(subscription, pop_result=InternalSubscription._pop_publish_result):
    subscription.max_notifications_per_publish = BEHAVIOR.get("max_notifications", 0)
    result = pop_result(subscription)
    if result.NotificationMessage.NotificationData and "drop_message" in BEHAVIOR:
        if BEHAVIOR.pop("drop_message") == "permanently":
            subscription.publish([result.NotificationMessage.SequenceNumber])
        return pop_result(subscription)
    return result


InternalSession.browse = limit_operations(InternalSession.browse, "NodesToBrowse")
InternalSession.create_monitored_items = limit_operations(
    InternalSession.create_monitored_items, "ItemsToCreate"
)
InternalSubscription._pop_publish_result = pop_publish_result


async def set_behavior(server, behavior):
    BEHAVIOR.clear()
    BEHAVIOR.update(behavior)
    rejected_requests.clear()
    server.iserver.max_monitored_item_queue_size = behavior.get("queue_size", 10_000)
    for name in ("MaxNodesPerBrowse", "MaxMonitoredItemsPerCall"):
        node = server.get_node(ua.NodeId(getattr(ua.ObjectIds, LIMITS + name)))
        await node.write_value(behavior.get("declared_limit", 0), ua.VariantType.UInt32)
    namespaces = server.get_node(ua.NodeId(ua.ObjectIds.Server_NamespaceArray))
    uris = (await namespaces.read_value())[:2] + behavior.get("namespaces", ["urn:plant"])
    await namespaces.write_value(uris)


class UserManager:
    def get_user(self, _server, username=None, password=None, certificate=None):
        is_channel = username is None and certificate is not None
        return User(UserRole.User) if is_channel or (username, password) == ("plant", "tr0ub4dor") else None


async def main(port, names, certificates=None):
    logging.disable()
    server = Server(user_manager=UserManager() if certificates else None)
    await server.init()
    server.set_endpoint(f"opc.tcp://127.0.0.1:{port}")
    server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
    if certificates:
        server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
        await server.set_application_uri("urn:server")
        await server.load_certificate(f"{certificates}/server.pem")
        await server.load_private_key(f"{certificates}/key.pem")
    namespace = await server.register_namespace("urn:plant")
    unit = await server.nodes.objects.add_object(namespace, "Reactor")
    # The server assigns the node ids in order: i=1 to the object, and i=2 onward to its variables.
    nodes = {name: await unit.add_variable(namespace, name, 0.0) for name in names.split(",")}
    # A reference to another server's FI-1, whose node id is that of TI-2 on this server.
    remote = ua.ExpandedNodeId(3, namespace, ServerIndex=1)
    server.iserver.aspace[server.nodes.objects.nodeid].references.append(
        ua.ReferenceDescription(
            ReferenceTypeId=ua.NodeId(ua.ObjectIds.Organizes),
            IsForward=True,
            NodeId=remote,
            BrowseName=ua.QualifiedName("FI-1", namespace),
            NodeClass=ua.NodeClass.Variable,
        )
    )
    async with server:
        print("ready", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            command = json.loads(line)
            if isinstance(command, dict):
                await set_behavior(server, command)
            for name, value, time, status in command if isinstance(command, list) else []:
                data = ua.DataValue(
                    ua.Variant(value, ua.VariantType.Double),
                    ua.StatusCode(getattr(ua.StatusCodes, status) if isinstance(status, str) else status),
                    SourceTimestamp=datetime.fromisoformat(time).replace(tzinfo=UTC),
                )
                await server.write_attribute_value(nodes[name].nodeid, data)
            print(len(rejected_requests), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
