"""How a pool outlives its tasks. Nothing here has a socket, a thread or a clock."""
