"""A relay's private certificate authority, the only one that parties trust for that relay."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_LIFETIME = timedelta(days=30 * 365)
SERVER_LIFETIME = timedelta(days=3 * 365)

_Key = ec.EllipticCurvePrivateKey


class CertificateAndKey(NamedTuple):
    """A certificate and its private key, both PEM-encoded."""

    certificate: bytes
    key: bytes


def create_authority() -> CertificateAndKey:
    """Return a new self-signed P-256 certificate authority, valid for `AUTHORITY_LIFETIME`."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _build_name(f"carpool relay {secrets.token_hex(8)}")
    # digital signature, certificate signing and revocation list signing
    usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    builder = _create_builder(name, name, key, datetime.now(UTC) + AUTHORITY_LIFETIME)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _sign_certificate(builder.add_extension(usage, critical=True), key, key)


def issue_certificate(authority: CertificateAndKey, hosts: list[str], expires_at: datetime) -> CertificateAndKey:
    """Return a server certificate for `hosts`. Cluster nodes also use it as a client certificate."""
    issuer = x509.load_pem_x509_certificate(authority.certificate).subject
    signing_key = serialization.load_pem_private_key(authority.key, password=None)
    assert isinstance(signing_key, _Key)
    key = ec.generate_private_key(ec.SECP256R1())
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    builder = (
        _create_builder(_build_name("carpool relay server"), issuer, key, expires_at)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_build_alternative_name, dict.fromkeys(hosts))), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()), False)
    )
    return _sign_certificate(builder, key, signing_key)


def read_expiry(certificate: bytes) -> datetime:
    """Return the end of the validity period of the PEM-encoded `certificate`."""
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def _create_builder(subject: x509.Name, issuer: x509.Name, key: _Key, expires_at: datetime) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.now(UTC) - timedelta(days=1),
        not_valid_after=expires_at,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _sign_certificate(builder: x509.CertificateBuilder, key: _Key, signing_key: _Key) -> CertificateAndKey:
    pem = serialization.Encoding.PEM
    return CertificateAndKey(
        builder.sign(signing_key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return x509.DNSName(host)
