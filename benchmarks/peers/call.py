"""Make one pickled call, in a fresh process of a contender's environment.

python call.py CALL_FILE RESULT_FILE
"""

import json
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    call, result = map(Path, sys.argv[1:])
    result.with_suffix(".tmp").write_text(json.dumps(pickle.loads(call.read_bytes())()))
    result.with_suffix(".tmp").replace(result)
