"""The command line's flags for `InputOptions`, by the name of each option."""

import dataclasses

from mlindex.inputs.base.options import FORMATS, InputFlag, InputOptions

INPUT_FLAGS: dict[str, InputFlag] = {
    field.name: flag._replace(help=flag.help.format(formats=", ".join(FORMATS)))
    for field in dataclasses.fields(InputOptions)
    if (flag := field.metadata.get("flag"))
}
