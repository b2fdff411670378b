"""The errors that `MqttClient` raises when a broker rejects the connection."""

import socket
import threading

import pytest

from wcnn import WcnnError
from wcnn.feeds.address import Address
from wcnn.feeds.config import Login


def send_connack(server, return_code):
    connection, _ = server.accept()
    with connection:
        connection.recv(1024)
        connection.sendall(bytes([0x20, 2, 0, return_code]))


@pytest.mark.parametrize(
    ("return_code", "reason", "is_login_error"),
    [
        (2, "Client identifier not valid", False),
        (3, "Server unavailable", False),
        (4, "Bad user name or password", True),
        (5, "Not authorized", True),
    ],
)
def test_rejection_error_names_reason_and_matching_remedy(return_code, reason, is_login_error):
    client_module = pytest.importorskip("wcnn.feeds.mqtt.client")
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_connack, args=(server, return_code), daemon=True).start()
        address = Address.parse(f"mqtt://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(WcnnError, match=reason) as error:
            client_module.MqttClient(address, Login()).open(must_connect=True)
    assert ("Check the username and password" in str(error.value)) == is_login_error
