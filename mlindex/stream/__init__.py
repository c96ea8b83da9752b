"""Where the order meets the index: read-ahead, a bounded cache, and batches.

I/O threads fetch runs. One producer thread plans a *chunk* of many steps at a time and finds its
records, while workers decode *bundles* of runs and copy the chunk out. The caller's thread only
cuts the chunk into batches.
"""
