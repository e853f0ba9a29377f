"""One reader for each format of record. `sources/records.py` has the table of them."""
