"""What a caller shows to be let in."""

from __future__ import annotations

import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from farhand.cluster.security.credentials import Credentials, CredentialsPath
from farhand.protos.errors import InvalidArgumentError

_HEADER = "authorization"


@dataclass(frozen=True)
class Access:
    """A cluster's secrets. Workers use theirs both to check callers and to call their peers."""

    token: str | None = field(default=None, repr=False)
    credentials: Credentials | None = None

    @classmethod
    def resolve(
        cls,
        token: str | None,
        fallback_token: str | None = None,
        credentials: CredentialsPath | None = None,
        fallback_credentials: str | None = None,
    ) -> Access:
        """Takes the arguments first, then the cluster's own, then the environment."""
        if credentials is None:
            credentials = fallback_credentials
        if token is None:
            token = fallback_token or os.environ.get("FARHAND_TOKEN", "").strip() or None
        return cls(None if token is None else cls.checked_token(token), Credentials.resolve(credentials))

    @staticmethod
    def checked_token(token: object) -> str:
        if not isinstance(token, str) or not token.strip():
            raise InvalidArgumentError("a token must be a string that is not empty")
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgumentError("a token must be one line of printable ASCII")
        return token.strip()

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return () if self.token is None else ((_HEADER, f"Bearer {self.token}"),)

    def admits(self, metadata: Iterable[Any]) -> bool:
        """Checks the token. A certificate is checked in the handshake, before any call."""
        if self.token is None:
            return True
        shown = next((value for key, value in metadata if key == _HEADER), "")
        return hmac.compare_digest(shown.encode(errors="replace"), f"Bearer {self.token}".encode())
