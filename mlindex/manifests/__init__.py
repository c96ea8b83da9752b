"""Users' files in, Arrow batches out."""

from mlindex.manifests.inputs import Input, find_inputs
from mlindex.manifests.options import ReadingOptions
from mlindex.manifests.scanning import scan
from mlindex.manifests.tasks import Piece, Runner, Scan

__all__ = ["Input", "Piece", "ReadingOptions", "Runner", "Scan", "find_inputs", "scan"]
