"""One class for each kind of remote store. It holds all that is particular to that store's client.

The clients are optional, so `storage/store.py` lists these classes by name.
"""
