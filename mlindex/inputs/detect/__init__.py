"""All guessing about manifests, from the start of a file.

One guess can be overturned later: `quoting` judges it again by what the whole file showed.
"""
