"""The op table's rows for the chapter `missing`."""

TABLE = {}
REFERENCES = {}
STRICTER = {}
ROUNDED = set()
LATE = ()
