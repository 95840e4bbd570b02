"""Defines every persistent format: of a store, of a recipient's copy and of a bundle.

Users hold data in these formats from released versions. A file name, serialized key, row kind or
hash in this package can change only with a new format number and a migration. The same applies to
the catalogue's tables. Python names are free to change.
"""
