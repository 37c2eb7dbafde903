"""`farhand worker --join`: a worker that takes a name in a shared folder, and keeps its entry there."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import ipaddress
import logging
import math
import socket
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from farhand._cli.logs import log_to_stderr
from farhand.cluster.joining.claim import Claim
from farhand.cluster.joining.folder import HEARTBEAT, SECRETS, Folder
from farhand.cluster.joining.probe import leads_to_loopback, this_machine
from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import Credentials
from farhand.cluster.specs.address import is_loopback, join_address, split_address
from farhand.cluster.specs.description import Description, describe
from farhand.cluster.specs.device import parse_task
from farhand.cluster.specs.spec import located, parse_index, parse_job
from farhand.cluster.transport.channels import Dialer
from farhand.protos.errors import Error, FailedPreconditionError, InvalidArgumentError
from farhand.worker.serving.server import Server, incarnation_of

_log = logging.getLogger("farhand.worker")
_PROBE_TIMEOUT = 4.0
_LEAVE_WAIT = 2.0  # The folder's server may not be answering.


class Announcer:
    """After `join`, its thread writes the fields. `_lock` keeps it from putting back an entry that `leave` removes."""

    def __init__(
        self, args: argparse.Namespace, token: str | None, make_server: Callable[[Description, str], Server]
    ) -> None:
        self._make_server, self._log_level = make_server, args.log_level
        with located("--job"):
            self._job = parse_job("worker" if args.job is None else args.job)
        with located("--task"):
            self._index = None if args.task is None else parse_index(args.task)
        log_to_stderr(f"/job:{self._job}", self._log_level)
        self._host, self._port, self._only_on = _whereabouts(args.advertise, args.bind)
        self._folder = Folder(args.join)
        self._folder.make()
        self._has_own_secrets = args.credentials is not None
        if not self._has_own_secrets:
            self._folder.provide_secrets(_new_secrets)
        self._credentials = Credentials.load(args.credentials) if self._has_own_secrets else self._folder.credentials()
        self._check_secrets()
        self._dialer = Dialer(Access(token and Access.checked_token(token), self._credentials), _PROBE_TIMEOUT)
        self._lock = threading.Lock()
        self._leaving, self._left = threading.Event(), threading.Event()

    def join(self) -> None:
        self._enter(self._dialer)
        threading.Thread(target=self._keep, name="farhand-announcer", daemon=True).start()

    def stop(self, *, drain: float) -> None:
        """The entry stays, and is kept fresh, for as long as the worker may hold blocks."""
        self._leaving.set()
        self.server.stop(drain=drain)

    def leave(self) -> None:
        def release() -> None:
            with self._lock:
                self._claim.release()

        self._left.set()
        (thread := threading.Thread(target=release, name="farhand-stop", daemon=True)).start()
        thread.join(_LEAVE_WAIT)

    def _enter(self, dialer: Dialer | None) -> None:
        while True:
            self._claim = claim = Claim(self._folder, self._job, self._index, dialer)
            with contextlib.ExitStack() as undo:
                undo.callback(claim.release)
                log_to_stderr(claim.task, self._log_level)
                job, index = parse_task(claim.task)
                description = describe({job: {index: join_address(self._host, self._port)}})
                server = self._make_server(
                    dataclasses.replace(description, own_task=claim.task), self._credentials.path
                )
                self.server = undo.enter_context(server)
                address = join_address(self._host, self._port or split_address(server.address)[1])
                if claim.announce(address=address, incarnation=incarnation_of(server), only_on=self._only_on):
                    undo.pop_all()
                    return print(f"{claim.task} is ready at {address}", flush=True)

    def _keep(self) -> None:
        trouble, is_displaced = "", False
        while not self._left.wait(HEARTBEAT):
            try:
                if not is_displaced and not self._renew() and not self._leaving.is_set():
                    _log.warning(
                        "another worker has taken its name in %s. It hands its blocks over, and joins under a new name "
                        "once no context needs it",
                        self._folder,
                    )
                    is_displaced, self._index = True, None
                    self.server.stop(drain=math.inf)
                if is_displaced and not self._leaving.is_set():
                    self._check_secrets()
                    self._enter(None)  # Or two that cannot dial each other would take turns at one name for ever.
                    is_displaced = False
                trouble = ""
            except (Error, OSError) as error:
                problem = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
                if trouble != problem:
                    _log.warning("it cannot keep its entry in %s, and goes on trying: %s", self._folder, problem)
                trouble = problem

    def _renew(self) -> bool:
        with self._lock:
            return self._left.is_set() or self._claim.renew(self._check_secrets)

    def _check_secrets(self) -> None:
        """A folder that was emptied gets them back. One that has others by now is another cluster's."""
        own = self._credentials
        if not self._has_own_secrets:
            self._folder.provide_secrets(lambda: own.certificate + own.authority + own.key)
        if SECRETS in self._folder.names() and self._folder.credentials().authority != own.authority:
            cure = "Leave out --credentials, or use another folder" if self._has_own_secrets else "Restart this worker"
            raise FailedPreconditionError(f"the folder {self._folder} has other secrets than this worker. {cure}.")


def _new_secrets() -> bytes:
    from farhand._cli.keygen import CLOCK_SKEW, DAYS, make_bundle  # Only the first worker needs `cryptography`.

    now = datetime.now(UTC)
    return make_bundle(now - CLOCK_SKEW, now + timedelta(days=DAYS))


def _whereabouts(advertise: str | None, bind: str | None) -> tuple[str, int, str]:
    """The host and port to announce, and this machine's mark if no other can reach it there."""
    with located("--bind"):
        bound = None if bind is None else _host_and_port(bind)[0]
    if advertise is not None:
        with located("--advertise"):
            host, port = _host_and_port(advertise)
            if _is_wildcard(host):
                raise InvalidArgumentError(f"nobody can dial {host}. Give this host's name or one of its addresses.")
    else:
        host, port = socket.gethostname() if bound is None or _is_wildcard(bound) else bound, 0
    try:
        is_local = is_loopback(host) or leads_to_loopback(bound or host)
    except (OSError, UnicodeError):
        raise InvalidArgumentError(
            f"the name {bound or host!r} does not resolve on this host. Give --advertise an address at which the other "
            "hosts reach this one."
        ) from None
    if is_local and not is_loopback(bound or host):
        _log.warning(
            "the name %s leads to loopback here, so only this host can reach this worker. For other hosts, give "
            "--advertise one of its addresses, or add --bind 0.0.0.0 if they know it by that name",
            bound or host,
        )
    # Behind a relay, the announced address may be public although the bound one is not.
    return host, port, this_machine() if is_local and (bound in (None, host) or is_loopback(host)) else ""


def _host_and_port(text: str) -> tuple[str, int]:
    """The port may be left out, and then so may an IPv6 host's brackets."""
    text = text.strip()
    if text.count(":") > 1 and not text.startswith("["):
        text = f"[{text}]"
    return split_address(text if ":" in text.rpartition("]")[2] else f"{text}:0")


def _is_wildcard(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_unspecified
    return False
