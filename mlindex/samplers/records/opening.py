"""Where pickles from version 0.2 look for the folder of an `Index` converted in memory."""

from mlindex.samplers.opening import _Held

__all__ = ["_Held"]
