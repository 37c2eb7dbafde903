"""Host names, resolved as every other program on the machine resolves them.

gRPC's own resolver reads only DNS and /etc/hosts, so it misses what NSS modules know, such as Slurm's and mDNS. Its
other one uses the system's, but with no time limit, and can be chosen only for a whole process.
"""

from __future__ import annotations

import ipaddress
import socket
import threading
from concurrent.futures import Future

from farhand.cluster.specs.address import canonical_host, join_address, split_address


def look_up(address: str) -> Future[str | None]:
    """A gRPC target with the host's numbers, or None to leave `address` to gRPC. Nobody has to wait for the answer."""
    host, port = split_address(address)
    answer: Future[str | None] = Future()
    answer.set_running_or_notify_cancel()
    if _is_number(host) or canonical_host(host) == "localhost":
        answer.set_result(None)
    else:
        threading.Thread(
            target=lambda: answer.set_result(_target(host, port)), name="farhand-lookup", daemon=True
        ).start()
    return answer


def numbers_soon(host: str) -> Future[list[str]]:
    """`numbers_of`, or none. Nobody has to wait for the answer."""
    answer: Future[list[str]] = Future()
    answer.set_running_or_notify_cancel()

    def find() -> None:
        try:
            answer.set_result(numbers_of(host))
        except OSError:
            answer.set_result([])

    if _is_number(host) or canonical_host(host) == "localhost":
        find()
    else:
        try:
            threading.Thread(target=find, name="farhand-lookup", daemon=True).start()
        except RuntimeError:
            answer.set_result([])
    return answer


def numbers_of(host: str) -> list[str]:
    """Every IP address at which a client may look for `host`, or else OSError."""
    if _is_number(host):
        return [host]
    if canonical_host(host) == "localhost":
        return ["127.0.0.1", "::1"]  # gRPC dials both, whatever /etc/hosts says.
    found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(socket.getnameinfo(address, socket.NI_NUMERICHOST)[0] for *_, address in found))


def _target(host: str, port: int) -> str | None:
    try:
        numbers = numbers_of(host)
    except OSError:
        return None
    if not any(":" in number for number in numbers):
        return "ipv4:" + ",".join(join_address(number, port) for number in numbers)
    # A target has one family, and IPv6 can spell both. In a URI, the % before a zone is escaped.
    numbers = [number.replace("%", "%25") if ":" in number else f"::ffff:{number}" for number in numbers]
    return "ipv6:" + ",".join(join_address(number, port) for number in numbers)


def _is_number(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
