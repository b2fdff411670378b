"""OPC UA authentication, channel encryption and verification of the server's certificate."""

import ipaddress
import logging
from datetime import UTC, datetime
from pathlib import Path

from asyncua import Client, ua
from asyncua.crypto import security_policies, uacrypto
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509 import verification

from wcnn.errors import WcnnError
from wcnn.feeds.address import Address
from wcnn.feeds.config import Login

PASSWORD_VARIABLE = "WCNN_OPCUA_PASSWORD"
_POLICIES = (  # the strongest first
    security_policies.SecurityPolicyAes256Sha256RsaPss,
    security_policies.SecurityPolicyBasic256Sha256,
    security_policies.SecurityPolicyAes128Sha256RsaOaep,
)
_ENCRYPTION_REMEDY = "Set `certificate`, `private_key` and `trusted`"
_PEM_HEADER = b"-----BEGIN"


def _is_free_of_credentials(record: logging.LogRecord) -> bool:
    """Return whether a log record quotes no ActivateSession request, which contains the password."""
    return not any(isinstance(argument, ua.ActivateSessionRequest) for argument in record.args or ())


# This logger writes every request at DEBUG.
logging.getLogger("asyncua.client.ua_client.UASocketProtocol").addFilter(_is_free_of_credentials)


def _load_certificates(path: Path, setting: str) -> list[x509.Certificate]:
    try:
        content = path.read_bytes()
        if _PEM_HEADER in content:
            return x509.load_pem_x509_certificates(content)
        return [x509.load_der_x509_certificate(content)]
    except (OSError, ValueError):
        raise WcnnError(
            f"Cannot load {path} (feed setting `{setting}`) as a PEM or DER certificate."
        ) from None


def _load_private_key(path: Path) -> uacrypto.CertProperties:
    try:
        content = path.read_bytes()
        is_pem = _PEM_HEADER in content
        load_key = serialization.load_pem_private_key if is_pem else serialization.load_der_private_key
        load_key(content, None)
    except (OSError, ValueError, TypeError):
        raise WcnnError("The feed setting `private_key` must name an unencrypted PEM or DER key.") from None
    return uacrypto.CertProperties(content, "pem" if is_pem else "der")


def _as_der(certificate: x509.Certificate) -> uacrypto.CertProperties:
    return uacrypto.CertProperties(certificate.public_bytes(serialization.Encoding.DER), "der")


def _get_application_uri(certificate: x509.Certificate) -> str:
    """Return the certificate's URI, which servers require as the client's application URI."""
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            for uri in extension.value.get_values_for_type(x509.UniformResourceIdentifier):
                return uri
    raise WcnnError("The client certificate has no URI in subjectAltName. Add one, such as urn:wcnn.")


def find_trust_error(certificate: x509.Certificate, trusted: list[x509.Certificate], host: str) -> str | None:
    """Return why a server's certificate is not trusted, or None if it is.

    It must be within its validity period, and either be in `trusted` or be issued to `host` by one of them.
    """
    if not certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc:
        return "it is expired or not yet valid"
    if certificate in trusted:
        return None
    name: x509.IPAddress | x509.DNSName
    try:
        name = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host.encode("idna").decode())
    # OPC UA certificates do not follow the Web PKI's extension rules, so require only these extensions.
    server_policy = verification.ExtensionPolicy.permit_all().require_present(
        x509.SubjectAlternativeName, verification.Criticality.AGNOSTIC, None
    )
    ca_policy = verification.ExtensionPolicy.permit_all().require_present(
        x509.BasicConstraints, verification.Criticality.AGNOSTIC, None
    )
    builder = verification.PolicyBuilder().store(verification.Store(trusted))
    builder = builder.extension_policies(ca_policy=ca_policy, ee_policy=server_policy)
    try:
        builder.build_server_verifier(name).verify(certificate, [])
    except verification.VerificationError:
        return f"it is neither listed as trusted, nor issued to {host} by a trusted certificate authority"
    return None


class ClientSecurity:
    """Loads the credentials and certificates once, and applies them to each new client.

    If `login` has a `certificate`, the channel is signed and encrypted, with no fallback. The constructor
    raises WcnnError if `login` is incomplete, or a file cannot be read.
    """

    def __init__(self, address: Address, login: Login) -> None:
        self._address = address
        self._username = login.get_username(address)
        self._password = login.read_password(PASSWORD_VARIABLE)
        self.is_encrypted = any((login.certificate, login.private_key, login.trusted))
        if not self.is_encrypted:
            if self._username and self._password:
                address.check_plaintext_login(login.insecure, _ENCRYPTION_REMEDY)
            return
        if not (login.certificate and login.private_key and (login.trusted or login.insecure)):
            raise WcnnError(f"Encrypted OPC UA needs all three files. {_ENCRYPTION_REMEDY}.")
        self._certificate = _load_certificates(login.certificate, "certificate")[0]
        self._uri = _get_application_uri(self._certificate)
        self._key = _load_private_key(login.private_key)
        trusted = None if login.insecure else login.trusted
        self._trusted = _load_certificates(trusted, "trusted") if trusted else None

    async def configure_client(self, client: Client) -> None:
        """Set a client's credentials and security policy. Reject an unsuitable server before login."""
        if self._username:
            client.set_user(self._username)
            client.set_password(self._password or "")
        endpoints = await client.connect_and_get_server_endpoints()
        if not self.is_encrypted:
            if all(endpoint.SecurityMode != ua.MessageSecurityMode.None_ for endpoint in endpoints):
                raise WcnnError(f"it allows only secure connections. {_ENCRYPTION_REMEDY}")
            return
        encrypted = ua.MessageSecurityMode.SignAndEncrypt
        offered = {item.SecurityPolicyUri: item for item in endpoints if item.SecurityMode == encrypted}
        policy = next((policy for policy in _POLICIES if policy.URI in offered), None)
        if policy is None:
            raise WcnnError("it offers no SignAndEncrypt endpoint with Basic256Sha256 or better. Enable one")
        certificate = uacrypto.x509_from_der(offered[policy.URI].ServerCertificate)
        if certificate is None:
            raise WcnnError("its SignAndEncrypt endpoint has no certificate. Install one on the server")
        if self._trusted and (reason := find_trust_error(certificate, self._trusted, self._address.host)):
            raise WcnnError(f"its certificate is not trusted: {reason}. Check the feed setting `trusted`")
        client.application_uri = self._uri
        local, remote = _as_der(self._certificate), _as_der(certificate)
        await client.set_security(policy, local, self._key, server_certificate=remote, mode=encrypted)
