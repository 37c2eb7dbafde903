"""`farhand keygen`: makes a cluster's TLS credentials. Nothing else imports `cryptography`."""

from __future__ import annotations

import argparse
import os
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from farhand.cluster.security.credentials import MEMBER_NAME
from farhand.protos.errors import AlreadyExistsError, InvalidArgumentError

DAYS, _MAX_DAYS = 3650, 36500
CLOCK_SKEW = timedelta(days=1)  # The file must work at once on a machine whose clock is behind.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the file to write, which must not exist")
    parser.add_argument("--days", type=_days, default=DAYS, metavar="N", help="how long it is valid (default: 3650)")


def run(args: argparse.Namespace) -> int:
    now = datetime.now(UTC)
    end = now + timedelta(days=args.days)
    _write_new(args.file, make_bundle(now - CLOCK_SKEW, end))
    print(
        f"Wrote {args.file}, valid until {end:%Y-%m-%d}. Give it to every worker and client, as --credentials, "
        "credentials= or FARHAND_CREDENTIALS, and to nobody else."
    )
    return 0


def make_bundle(start: datetime, end: datetime) -> bytes:
    """A new authority signs one certificate. Its key is then dropped, so nobody can ever sign another."""
    authority_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    authority_name = _name(f"farhand cluster {secrets.token_hex(8)}")

    def sign(subject: x509.Name, holder: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            authority_name, subject, holder.public_key(), x509.random_serial_number(), start, end
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(holder.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    authority = sign(authority_name, authority_key, x509.BasicConstraints(ca=True, path_length=0), _usage(ca=True))
    certificate = sign(
        _name(MEMBER_NAME),
        key,
        x509.BasicConstraints(ca=False, path_length=None),
        _usage(ca=False),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
        x509.SubjectAlternativeName([x509.DNSName(MEMBER_NAME)]),
    )
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    # OpenSSL takes a file's first certificate as the key's.
    return certificate + authority + secret


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _usage(*, ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=ca,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )


def _days(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= _MAX_DAYS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MAX_DAYS}")
    return int(text)


def _write_new(path: Path, data: bytes) -> None:
    """The file is private from its first moment. O_EXCL also refuses a link, even one that leads nowhere."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise AlreadyExistsError(
            f"{path} exists already, and a running cluster may depend on it. Choose another name, or remove it first."
        ) from None
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write {path}: {error.strerror}. Choose a folder that exists and that you may write to."
        ) from None
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except BaseException:
        path.unlink()
        raise
