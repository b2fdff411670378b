"""asyncua's DEBUG log holds no password."""

import asyncio

import pytest

from wcnn.feeds.address import Address
from wcnn.feeds.config import Login

asyncua = pytest.importorskip("asyncua")


def test_debug_log_omits_password(find_free_port, caplog, monkeypatch):
    from wcnn.feeds.opcua.security import ClientSecurity

    url = f"opc.tcp://127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("WCNN_OPCUA_PASSWORD", "tr0ub4dor")

    async def log_in():
        server = asyncua.Server()
        await server.init()
        server.set_endpoint(url)
        server.set_security_policy([asyncua.ua.SecurityPolicyType.NoSecurity])
        async with server:
            caplog.set_level("DEBUG")
            client = asyncua.Client(url)
            await ClientSecurity(Address.parse(url), Login(username="plant")).configure_client(client)
            async with client:
                pass

    asyncio.run(log_in())
    records = [record for record in caplog.records if not record.name.startswith("asyncua.server")]
    text = "\n".join(record.getMessage() for record in records)
    assert "CreateSessionRequest" in text
    assert "tr0ub4dor" not in text
