"""What each op means: its kernel, result rule and gradient. Private, and free of I/O."""
