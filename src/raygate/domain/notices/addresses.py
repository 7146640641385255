"""Decides which IP addresses a notice may be sent to."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")


def is_allowed(address: str, allowed_networks: Iterable[str]) -> bool:
    """Return whether a notice may go to an IP address: a public one, or one in the allowed networks."""
    target = _unwrapped(ip_address(address))
    if any(target in ip_network(network) for network in allowed_networks):
        return True
    is_site_local = isinstance(target, IPv6Address) and target.is_site_local
    return target.is_global and not (target.is_multicast or target.is_reserved or is_site_local)


def refusal(address: str) -> str:
    """Return the message that says why a notice may not go to this address."""
    return f"{address} is not a public address; an operator can add its network to `notices.allowed_networks`"


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Return the IPv4 address that an IPv6 address embeds, or else the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
