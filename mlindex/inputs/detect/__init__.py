"""All guessing about manifests.

`detect_options` looks at the start of a file, and returns plain options from which a reader is
made. One guess can be overturned later: `quoting` judges it again by what the whole file showed.
"""

from mlindex.inputs.detect.detected import Detected
from mlindex.inputs.detect.formats import detect_options

__all__ = ["Detected", "detect_options"]
