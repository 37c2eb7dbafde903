"""The op table's rows for the chapter `arranging`."""

TABLE = {}
REFERENCES = {}
STRICTER = {}
ROUNDED = set()
LATE = ()
