"""Which row each slot of each step holds: arithmetic only, with no I/O and no hidden state.

A seed means one order for good, so nothing here uses a library's random generator or a float whose
rounding could vary. Any change to a result is a change to users' training jobs.
"""
