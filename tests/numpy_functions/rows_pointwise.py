"""The op table's rows for the chapter `pointwise`."""

TABLE = {}
REFERENCES = {}
STRICTER = {}
ROUNDED = set()
LATE = ()
