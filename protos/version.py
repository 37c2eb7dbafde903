"""The release, which a worker tells its clients. The build reads it from here."""

VERSION = "0.1.0"
