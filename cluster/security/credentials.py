"""A cluster's TLS credentials: one PEM file with an authority's certificate, a certificate that it signed, and its key.

Every member, client or worker, shows that certificate and accepts only what that authority signed. The certificate
carries a fixed name in place of a host's, so it holds wherever a task moves.
"""

from __future__ import annotations

import contextlib
import os
import re
import ssl
from dataclasses import dataclass, field
from typing import TypeAlias

import grpc

from farhand.cluster.specs.files import read_bytes
from farhand.protos.errors import Error, InvalidArgumentError, UnauthenticatedError

MEMBER_NAME = "farhand"
ENVIRONMENT_VARIABLE = "FARHAND_CREDENTIALS"
RENEW = "Make a new file with 'farhand keygen FILE', and give it to every worker and client."
CHECK_CLOCK = "Check this machine's clock."
CredentialsPath: TypeAlias = str | os.PathLike[str]

_BLOCK = re.compile(rb"-----BEGIN ([A-Z ]+)-----[A-Za-z0-9+/=\s]+-----END \1-----")
_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's verification codes.
_KEY_LABELS = (b"PRIVATE KEY", b"EC PRIVATE KEY", b"RSA PRIVATE KEY")
_NOT_A_PATH = re.compile(r"-----BEGIN|^LS0tLS1|[\n\0]")  # The second is how PEM begins in base64.
_COPY_AGAIN = "Copy the cluster's file again, or make a new one for all members with 'farhand keygen FILE'."


@dataclass(frozen=True)
class Credentials:
    """A file's content, known to have passed a handshake with itself."""

    path: str  # Absolute, so that it means the same to a worker that starts after a change of folder.
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)
    authority: bytes = field(repr=False)
    contexts: tuple[ssl.SSLContext, ssl.SSLContext] = field(repr=False, compare=False)  # A caller's and a worker's.

    @classmethod
    def resolve(cls, path: CredentialsPath | None) -> Credentials | None:
        """Takes the argument first, then the environment."""
        if path is None:
            path = os.environ.get(ENVIRONMENT_VARIABLE, "").strip() or None
        return None if path is None else cls.load(path)

    @classmethod
    def load(cls, path: CredentialsPath) -> Credentials:
        """Refuses a bad file here, since gRPC would only log a line and then fail every connection."""
        name = _checked_name(path)
        path = os.path.abspath(os.path.expanduser(name))
        blocks = [(found[1], found[0] + b"\n") for found in _BLOCK.finditer(_read(name, path))]
        certificates = [block for label, block in blocks if label == b"CERTIFICATE"]
        keys = [block for label, block in blocks if label in _KEY_LABELS]
        if len(certificates) != 2 or len(keys) != 1:
            raise UnauthenticatedError(
                f"the credentials file {name} is truncated, or is some other file: it should hold 2 certificates and "
                f"1 private key, but holds {len(certificates)} and {len(keys)}. {_COPY_AGAIN}"
            )
        certificate, authority = certificates
        try:
            contexts = _shake_hands(path, authority)
        except OSError as error:
            raise UnauthenticatedError(f"the credentials file {name} {_fault(error)}") from None
        return cls(path, certificate, keys[0], authority, contexts)

    def has_expired(self) -> bool:
        try:
            _shake_hands(self.path, self.authority)
        except OSError as error:
            return getattr(error, "verify_code", None) == _EXPIRED
        return False

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)

    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.authority, require_client_auth=True)


def _checked_name(path: object) -> str:
    # A value that is no path may be the key itself, so these errors do not quote it.
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name.strip() or _NOT_A_PATH.search(name):
        raise InvalidArgumentError(
            f"credentials (or {ENVIRONMENT_VARIABLE}) must be the path of a file made by 'farhand keygen FILE', "
            "not its content or anything else."
        )
    return name


def _read(name: str, path: str) -> bytes:
    # OpenSSL opens the file a second time, which a pipe would not bear.
    if os.path.exists(path) and not os.path.isfile(path):
        raise UnauthenticatedError(f"the credentials file {name} is not a plain file. Check the path.")
    try:
        return read_bytes(name, "credentials file")
    except Error as error:
        raise UnauthenticatedError(str(error)) from None


def _shake_hands(path: str, authority: bytes) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Runs a handshake in memory, which checks the key, the signature, the name and the dates."""
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in (client, server):
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=authority.decode())
        context.load_cert_chain(path, password="")  # With none given, OpenSSL may ask for one on the terminal.
    client.options |= ssl.OP_NO_RENEGOTIATION
    server.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    server.num_tickets = 0
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=MEMBER_NAME), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:  # No version of TLS needs more turns.
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return client, server


def _fault(error: OSError) -> str:
    code = getattr(error, "verify_code", None)
    if code == _EXPIRED:
        return f"has expired. {RENEW}"
    if code == _NOT_YET_VALID:
        return f"is not valid yet. {CHECK_CLOCK}"
    cause = getattr(error, "verify_message", None) or getattr(error, "reason", None) or "bad encoding"
    return f"is damaged ({cause.lower().replace('_', ' ')}). {_COPY_AGAIN}"
