"""Lookup of each tag's OPC UA node."""

import re
from collections import defaultdict
from functools import partial

from asyncua import Client, ua

from wcnn.data.recording import format_names, normalize_name
from wcnn.errors import WcnnError
from wcnn.feeds.opcua.services import call_in_batches, read_batch_size

MAX_NODE_COUNT = 200_000
_URI_NODE_ID = re.compile(r"nsu=(.*?);([isgb]=.*)", re.DOTALL)
_FIRST_MOVABLE_NAMESPACE = 2  # Index 0 is the standard's namespace, and index 1 the server's own.


class NodeFinder:
    """Finds the nodes of tags. The constructor raises WcnnError if a node id is malformed.

    A tag that is not in `tag_mapping` is the variable with that browse name or string id, under the node
    `root` (None for all objects).
    """

    def __init__(self, tag_mapping: dict[str, str], root: str | None) -> None:
        self._tag_mapping = tag_mapping
        self._root = root or f"i={ua.ObjectIds.ObjectsFolder}"
        self._uri_by_index: dict[int, str] = {}
        for text in [*tag_mapping.values(), self._root]:
            _parse_node_id(text)

    async def find_nodes(self, client: Client, tags: list[str]) -> dict[str, ua.NodeId]:
        """Return the node id of each of `tags` that has one.

        Raises:
            WcnnError: Several variables match a tag, or there are too many nodes to search.
        """
        namespaces = await client.get_namespace_array()
        mapping = self._tag_mapping
        nodes = {tag: self._resolve_node_id(mapping[tag], namespaces) for tag in tags if tag in mapping}
        tag_by_key = {normalize_name(tag): tag for tag in tags if tag not in mapping}
        if not tag_by_key:
            return nodes
        root = self._resolve_node_id(self._root, namespaces)
        for key, matches in (await _find_variables(client, root, set(tag_by_key), namespaces)).items():
            if len(matches) > 1:
                ids = format_names(sorted(node.to_string() for node in matches))
                raise WcnnError(f"several nodes are named {tag_by_key[key]} ({ids}). Map one in `tags`")
            (nodes[tag_by_key[key]],) = matches
        return nodes

    def _resolve_node_id(self, text: str, namespaces: list[str]) -> ua.NodeId:
        """Return the node id in today's `namespaces`.

        A restarted server may renumber them, so an index keeps the URI that it had when it was first used.
        """
        node, uri = _parse_node_id(text)
        index = node.NamespaceIndex
        if uri is None and _FIRST_MOVABLE_NAMESPACE <= index < len(namespaces):
            self._uri_by_index.setdefault(index, namespaces[index])
        uri = uri or self._uri_by_index.get(index)
        if uri is None:
            return node
        if uri not in namespaces:
            raise WcnnError(f"it has no namespace {uri}. Use one of {format_names(namespaces)}")
        return ua.NodeId(node.Identifier, ua.Int16(namespaces.index(uri)))


def _parse_node_id(text: str) -> tuple[ua.NodeId, str | None]:
    """Return the node id, and its namespace's URI if `text` has one."""
    match = _URI_NODE_ID.fullmatch(text)
    try:
        return ua.NodeId.from_string(match[2] if match else text), match[1] if match else None
    except ua.UaError:
        raise WcnnError(f"{text!r} in the feed config is not a node id. Write it as ns=2;s=TI-101.") from None


def _get_local_node_id(node: ua.NodeId, namespaces: list[str]) -> ua.NodeId | None:
    """Return a reference's target as a node id on this server, or None if it is on another server."""
    uri = getattr(node, "NamespaceUri", None)
    if getattr(node, "ServerIndex", 0) or (uri and uri not in namespaces):
        return None
    return ua.NodeId(node.Identifier, ua.Int16(namespaces.index(uri)) if uri else node.NamespaceIndex)


async def _find_variables(
    client: Client, root: ua.NodeId, names: set[str], namespaces: list[str]
) -> dict[str, set[ua.NodeId]]:
    """Return the variables under `root` whose browse name or string id matches each of `names`."""
    batch_size = await read_batch_size(client, "MaxNodesPerBrowse")
    matches = defaultdict(set)
    visited = {root, ua.NodeId(ua.Int32(ua.ObjectIds.Server))}  # Server has only diagnostics.
    unvisited = [root]
    while unvisited:
        children = await call_in_batches(
            partial(_browse_children, client), unvisited[-batch_size:], batch_size
        )
        del unvisited[-batch_size:]
        for child in children:
            node = _get_local_node_id(child.NodeId, namespaces)
            if node is None or node in visited:
                continue
            visited.add(node)
            unvisited.append(node)
            if child.NodeClass == ua.NodeClass.Variable:
                string_ids = [node.Identifier] if isinstance(node.Identifier, str) else []
                for name in names.intersection(map(normalize_name, [child.BrowseName.Name, *string_ids])):
                    matches[name].add(node)
        if len(visited) > MAX_NODE_COUNT:
            raise WcnnError(f"it has over {MAX_NODE_COUNT:,} nodes. Set `root` or `tags` in the feed config")
    return matches


async def _browse_children(client: Client, parents: list[ua.NodeId]) -> list[ua.ReferenceDescription]:
    request = ua.BrowseParameters()
    for parent in parents:
        description = ua.BrowseDescription()
        description.NodeId = parent
        description.BrowseDirection = ua.BrowseDirection.Forward
        description.ReferenceTypeId = ua.NodeId(ua.Int32(ua.ObjectIds.HierarchicalReferences))
        description.IncludeSubtypes = True
        description.NodeClassMask = ua.UInt32(ua.NodeClass.Object | ua.NodeClass.Variable)
        description.ResultMask = ua.UInt32(ua.BrowseResultMask.All)
        request.NodesToBrowse.append(description)
    results = await client.uaclient.browse(request)
    # A server has few continuation points, and rejects large results beyond that. Retry those singly.
    rejected = [
        parent
        for parent, result in zip(parents, results)
        if result.StatusCode.value == ua.StatusCodes.BadNoContinuationPoints
    ]
    if len(parents) == 1 and rejected:
        results[0].StatusCode.check()
    children = []
    while True:
        children += [child for result in results for child in result.References or []]
        points = [result.ContinuationPoint for result in results if result.ContinuationPoint]
        if not points or len(children) > MAX_NODE_COUNT:
            break
        results = await client.uaclient.browse_next(ua.BrowseNextParameters(False, points))
        for result in results:
            result.StatusCode.check()  # An incomplete list could hide a second variable with a tag's name.
    for parent in rejected:
        children += await _browse_children(client, [parent])
    return children
