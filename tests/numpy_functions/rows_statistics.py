"""The op table's rows for the chapter `statistics`."""

TABLE = {}
REFERENCES = {}
STRICTER = {}
ROUNDED = set()
LATE = ()
