"""Workers on other hosts, started and kept running through the user's own ssh."""
