"""An MQTT client that reconnects automatically."""

import secrets
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from paho.mqtt.client import MQTT_ERR_QUEUE_SIZE, MQTT_LOG_ERR, Client, ConnectFlags
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from wcnn.errors import WcnnError
from wcnn.feeds.address import Address, check_characters
from wcnn.feeds.config import Login
from wcnn.feeds.source import MAX_RETRY_DELAY, TIMEOUT, ConnectionTracker

PASSWORD_VARIABLE = "WCNN_MQTT_PASSWORD"
_KEEPALIVE = 20  # seconds. A broker sends the last will after 1.5 times this.
_LOGIN_REJECTIONS = ("Bad user name or password", "Not authorized")
_TRANSIENT_TLS_REASONS = ("UNEXPECTED_EOF", "ALERT_INTERNAL_ERROR")


def _create_tls_context(login: Login) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=login.trusted)
        if login.certificate is not None:
            context.load_cert_chain(login.certificate, login.private_key, password="")
    except OSError as error:
        raise WcnnError(
            "Cannot load a file in the feed settings `trusted`, `certificate` or `private_key`: "
            f"{error.strerror}. Use PEM files, and a key without a passphrase."
        ) from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Allow trusting the broker's certificate itself.
    if login.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _is_tls_rejection(error: BaseException | None) -> bool:
    """Return whether a peer rejected the TLS settings. A broker that is down or overloaded does not."""
    is_tls_error = isinstance(error, ssl.SSLError) and error.errno == ssl.SSL_ERROR_SSL
    return is_tls_error and not any(reason in str(error) for reason in _TRANSIENT_TLS_REASONS)


class MqttClient:
    """A paho client with its login and network thread. Configure `paho` further before calling `open`.

    If `login` has a `client_id`, the broker queues messages while the client is disconnected. Otherwise the
    id is `default_client_id`, or random. `on_connect` runs in the network thread after each connection, and
    receives whether the broker kept the session. The password is read from the environment variable
    `password_variable`, unless `login` sets `password_env` or `password_file`.
    """

    def __init__(
        self,
        address: Address,
        login: Login,
        on_connect: Callable[[bool], None] = lambda _has_session: None,
        password_variable: str = PASSWORD_VARIABLE,
        default_client_id: str | None = None,
    ) -> None:
        self.address = address
        client_id = login.client_id or default_client_id or f"wcnn-{secrets.token_hex(8)}"
        check_characters(client_id, "the feed setting `client_id`")
        self._shared_id_hint = ""
        if login.client_id or default_client_id:
            shared = "`client_id`" if login.client_id else "--publish topic"
            self._shared_id_hint = f". If that recurs, check that no other monitor has the same {shared}"
        self.paho = Client(CallbackAPIVersion.VERSION2, client_id, clean_session=not login.client_id)
        self._on_connect = on_connect
        self._connection = ConnectionTracker(str(address))
        self._must_connect = False
        self._was_accepted = False  # whether the broker accepted the latest attempt
        self._is_closing = False
        self.unacknowledged_count = 0  # of published messages
        self._count_condition = threading.Condition()
        self._configure_login(login, password_variable)
        self.paho.reconnect_delay_set(min_delay=1, max_delay=MAX_RETRY_DELAY)
        self.paho.on_pre_connect = self._handle_pre_connect
        self.paho.on_connect = self._handle_connect
        self.paho.on_connect_fail = self._handle_connect_failure
        self.paho.on_disconnect = self._handle_disconnect
        self.paho.on_publish = self._handle_acknowledgement

    def _configure_login(self, login: Login, password_variable: str) -> None:
        address = self.address
        if (username := login.get_username(address)) is not None:
            check_characters(username, "the username")
            password = login.read_password(password_variable)
            if password and address.scheme == "mqtt":
                address.check_plaintext_login(login.insecure, "Use mqtts://")
            self.paho.username_pw_set(username, password)
        if address.scheme == "mqtts":
            self.paho.tls_set_context(_create_tls_context(login))
        elif login.trusted or login.certificate:
            raise WcnnError(f"The feed config names certificates, and {address} has no TLS. Use mqtts://.")

    def open(self, must_connect: bool = False) -> None:
        """Connect. An unreachable broker is retried indefinitely, unless `must_connect` makes it an error.

        Raises:
            WcnnError: The broker rejects the login or the client's certificate, or is not trusted.
        """
        self._must_connect = must_connect
        self.paho.connect_async(self.address.host, self.address.port, _KEEPALIVE)
        self.paho.loop_start()
        if not self._connection.first_attempt_done.wait(TIMEOUT):
            self._connection.record_failure(f"no response in {TIMEOUT:g} s. Check the address", must_connect)
        if self._connection.fatal_error:
            self.close()
            raise WcnnError(f"Cannot connect to {self.address}: {self._connection.fatal_error}.")

    def publish(self, topic: str, payload: str, retain: bool = False) -> None:
        """Publish a message at QoS 1. While the client is disconnected, it is queued in memory."""
        if self.paho.publish(topic, payload, qos=1, retain=retain).rc != MQTT_ERR_QUEUE_SIZE:
            with self._count_condition:
                self.unacknowledged_count += 1

    def wait_for_acknowledgements(self, max_pending: int, timeout: float) -> bool:
        """Wait until at most `max_pending` messages are unacknowledged. Return False on timeout."""
        with self._count_condition:
            return self._count_condition.wait_for(lambda: self.unacknowledged_count <= max_pending, timeout)

    def close(self, should_send_will: bool = False) -> None:
        """Disconnect. The broker sends the last will only with `should_send_will`."""
        self._is_closing = True
        if should_send_will and isinstance(connection := self.paho.socket(), socket.socket):
            with suppress(OSError):  # SSLSocket's own method would disable TLS under the network thread.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.paho.disconnect()
        self.paho.loop_stop()

    def _handle_pre_connect(self, *_: Any) -> None:
        self._was_accepted = False
        self.paho.on_log = self._handle_handshake_log

    def _handle_handshake_log(self, client: Client, _data: Any, level: int, _text: str) -> None:
        """Report a TLS alert, which paho only logs. TLS 1.3 rejects a certificate after the handshake."""
        connection = client.socket()
        if level != MQTT_LOG_ERR or not isinstance(connection, ssl.SSLSocket):
            return
        error = sys.exception()
        if not _is_tls_rejection(error):
            try:
                connection.recv(1)  # If sending failed first, the alert is still unread.
            except OSError as read_error:
                error = read_error
        if _is_tls_rejection(error):
            self._record_error(error)

    def _handle_connect(
        self, _client: Client, _data: Any, flags: ConnectFlags, reason: ReasonCode, *_: Any
    ) -> None:
        self.paho.on_log = None
        if reason.is_failure:
            name = reason.getName()
            remedy = ". Check the username and password" if name in _LOGIN_REJECTIONS else ""
            is_fatal = self._must_connect or name != "Server unavailable"
            self._connection.record_failure(f"the broker returned {name!r}{remedy}", is_fatal)
        else:
            self._was_accepted = True
            self._on_connect(flags.session_present)
            self._connection.record_connection()

    def _handle_connect_failure(self, _client: Client, _data: Any) -> None:
        self._record_error(sys.exception())  # paho passes no cause, but calls this from an except block.

    def _record_error(self, error: BaseException | None) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            remedy = "Add its certificate authority to the file in the feed setting `trusted`"
            cause = f"its certificate is not trusted ({error.verify_message}). {remedy}"
        elif _is_tls_rejection(error):
            remedy = "Check the port, and the feed settings `certificate` and `private_key`"
            cause = f"TLS failed ({getattr(error, 'reason', error)}). {remedy}"
        else:
            cause = f"{getattr(error, 'strerror', None) or error}. Check the address and the broker"
        self._connection.record_failure(cause, is_fatal=self._must_connect or _is_tls_rejection(error))

    def _handle_disconnect(self, *_: Any) -> None:
        hint = self._shared_id_hint if self._was_accepted else ""
        if not self._is_closing:
            self._connection.record_failure(f"the broker closed the connection{hint}", self._must_connect)

    def _handle_acknowledgement(self, *_: Any) -> None:
        with self._count_condition:
            self.unacknowledged_count -= 1
            self._count_condition.notify_all()
