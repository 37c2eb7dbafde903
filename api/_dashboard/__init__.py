"""The dashboard: `probes` ask the tasks, `program` reads a context, `board` makes one picture, `server` shows it."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING

from farhand._dashboard.board import Board
from farhand._dashboard.server import Server
from farhand.protos.errors import InvalidArgumentError

if TYPE_CHECKING:
    from farhand.client.connection.state import ContextState


class Dashboard:
    """Nothing runs until it first serves. One thread at a time may use it."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._servers: list[Server] = []

    def serve(self, port: int) -> str:
        """The URL at that port. For 0, any will do."""
        if isinstance(port, bool) or not isinstance(port, numbers.Integral) or not 0 <= port <= 65535:
            raise InvalidArgumentError(f"port must be a whole number from 0 to 65535, not {port!r}")
        if (server := next((x for x in self._servers if port in (0, x.port)), None)) is None:
            self._servers.append(server := Server(self._board.look, int(port)))
            if len(self._servers) == 1:
                self._board.start()
        return server.url

    def close(self) -> None:
        self._board.close()
        for server in self._servers:
            server.close()


def of_context(context: ContextState) -> Dashboard:
    from farhand._dashboard.program import Program  # The command line needs no client.

    program = Program(context)
    return Dashboard(Board(program.title, program.tasks, lambda: context.dialer.access, program))
