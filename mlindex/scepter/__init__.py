"""SCEPTER's index files and record layout, kept out of the rest.

A plain list has one record a line, its fields joined by a delimiter, with no quoting and no header.
A multi-level index is `{"index_level": n, "list": [...]}`. At level 1 the list holds records; above
that it holds the paths of text files, whose lines are the list of the level below. A multi-source
index maps keys to such objects, which also have `data_name`, `total`, `image_type` and perhaps
`image_size`.
"""
