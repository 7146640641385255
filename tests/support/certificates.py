"""A private CA, and a certificate from it for loopback."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


def make_certificates(folder, *, key_usage=True):
    """The files of the CA's certificate, the server's, and the server's key. Many real CAs lack `key_usage`."""
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())

    def issued(subject, its_key, *extensions):
        names = [x509.Name.from_rfc4514_string(f"CN={name}") for name in ("Test CA", subject)]
        now, day = datetime.now(UTC), timedelta(days=1)
        draft = x509.CertificateBuilder(*names, its_key.public_key(), x509.random_serial_number(), now - day, now + day)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(its_key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *extensions,
        ):
            draft = draft.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return draft.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    usage = [_SIGNS_CERTIFICATES] if key_usage else []
    files = {
        folder / "ca.pem": issued("Test CA", ca_key, x509.BasicConstraints(True, 0), *usage),
        folder / "server.pem": issued("gateway", key, loopback),
        folder / "key.pem": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    }
    for path, content in files.items():
        path.write_bytes(content)
    return list(files)
