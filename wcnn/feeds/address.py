"""Parsing of MQTT broker and OPC UA server URLs."""

import ipaddress
import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from wcnn.errors import WcnnError

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "opc.tcp": 4840}
MQTT_SCHEMES = ("mqtt", "mqtts")
# A broker may close the connection on control characters, surrogates and non-characters (MQTT 3.1.1, 1.5.3).
_PLANE_ENDS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_INVALID_CHARACTERS = rf"\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_PLANE_ENDS}"
_MAX_TOPIC_LENGTH = 1000


def check_characters(text: str, origin: str) -> None:
    """Raise WcnnError if `text` cannot be sent as an MQTT string. `origin` names where it was set."""
    if match := re.search(f"[{_INVALID_CHARACTERS}]", text):
        raise WcnnError(f"Remove the character {match[0]!r} from {origin}.")


def check_topic(topic: str, origin: str) -> None:
    """Raise WcnnError unless `topic` is one valid MQTT topic. `origin` names where it was set."""
    check_characters(topic, origin)
    if not 0 < len(topic) <= _MAX_TOPIC_LENGTH:
        raise WcnnError(f"A topic in {origin} must have 1 to {_MAX_TOPIC_LENGTH} characters.")
    if "+" in topic or "#" in topic:
        raise WcnnError(f"Topic {topic!r} in {origin} has a wildcard. Name a topic or a prefix without one.")
    if topic.partition("/")[0] in ("$share", "$queue"):
        raise WcnnError(
            f"Topic {topic!r} in {origin} is a shared subscription, which gives each subscriber only some "
            "of the values. Remove $share/GROUP/ or $queue/."
        )


def encode_tag(tag: str) -> str:
    """Return a tag's name as part of a topic, with percent-encoding where a topic needs it."""
    return re.sub(rf"^\$|[%+#{_INVALID_CHARACTERS}]", lambda match: quote(match[0], errors="replace"), tag)


@dataclass(frozen=True)
class Address:
    """A parsed URL. `path` is as written, with its leading slash. `str()` omits the username."""

    scheme: str
    host: str
    port: int
    path: str
    username: str | None

    @classmethod
    def parse(cls, url: str, schemes: tuple[str, ...] = tuple(DEFAULT_PORTS)) -> Self:
        """Parse a URL with one of `schemes`. Errors never quote it, since it may contain a password."""
        examples = " or ".join(f"{scheme}://host:{DEFAULT_PORTS[scheme]}" for scheme in schemes)
        invalid_url = WcnnError(f"Invalid URL. Write it as {examples}.")
        login, has_login, _ = url.partition("://")[2].rpartition("@")
        if has_login and ":" in login:
            raise WcnnError("A password in a URL is visible to other users. Use a variable or a file.")
        check_characters(url.rstrip("\r\n"), "the URL")  # urlsplit would silently remove a line break.
        try:
            parts = urlsplit(url, allow_fragments=False)
            port = parts.port
            (parts.hostname or "").encode("idna")
        except ValueError:
            raise invalid_url from None
        if parts.scheme not in schemes or not parts.hostname or parts.query or port == 0:
            raise invalid_url
        username = unquote(parts.username) if parts.username else None
        return cls(parts.scheme, parts.hostname, port or DEFAULT_PORTS[parts.scheme], parts.path, username)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"

    @property
    def server(self) -> tuple[str, str, int]:
        """The scheme, host and port, which identify the server."""
        return self.scheme, self.host, self.port

    @property
    def topic(self) -> str:
        """The path as an MQTT topic prefix. It may be empty."""
        topic = unquote(self.path).removeprefix("/").removesuffix("#").rstrip("/")
        if topic:
            check_topic(topic, "the URL")
        return topic

    def check_plaintext_login(self, insecure: bool, remedy: str) -> None:
        """Raise WcnnError if a password would go unencrypted to a remote host, unless `insecure`."""
        try:
            is_local = ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            is_local = self.host == "localhost"
        if not is_local and not insecure:
            raise WcnnError(
                f"The password would be sent to {self} unencrypted. {remedy}, "
                "or set insecure: true in the feed config."
            )

    def check_installed(self) -> None:
        """Raise WcnnError if the scheme's client library is not installed."""
        is_mqtt = self.scheme in MQTT_SCHEMES
        package, extra = ("paho-mqtt", "mqtt") if is_mqtt else ("asyncua", "opcua")
        if find_spec("paho" if is_mqtt else "asyncua") is None:
            raise WcnnError(f"{self.scheme}:// needs {package}. Install it, or the extra wcnn[{extra}].")
