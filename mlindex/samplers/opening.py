"""Where pickles from version 0.1 look for the folder of an `Index` converted in memory."""

from mlindex.samplers.records.opening import _Held

__all__ = ["_Held"]
