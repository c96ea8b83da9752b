"""The stored format, and `Index`, which reads it. docs/format.md is the specification.

INDEX/index.json          the current root, written last
      roots/N.json        every committed root
      branches/ID.bin     branches: each is a list of nodes
      leaves/ID.arrow     Arrow IPC files: each record batch is a block
      drops/              the numbers of the rows that updates removed

Every file but index.json is immutable, and an ID is the hash of its file's content.
"""
