"""A shared folder in which workers announce themselves: its format, taking a name there, and who is still alive."""
