"""Where the order meets the index: read-ahead, a bounded cache, and batches.

I/O threads fetch runs, and another thread decodes them in *bundles*. The producer thread plans a
*chunk* of many steps at a time, and copies its records out of the bundles. The caller's thread only
cuts the chunk into batches.
"""
