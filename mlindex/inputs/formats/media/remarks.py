"""What a build says about media, counted over all of a source's files."""

import enum
from collections import Counter
from dataclasses import dataclass, field

from mlindex.inputs.base.kinds import is_doubtful_label
from mlindex.inputs.base.manifest import Manifest
from mlindex.wording import counted, option


class Remark(enum.Enum):
    """A noun to count, and the text around its count and its first example."""

    LINK = "link", "left out {count}, such as {example}"
    NO_EXTENSION = "member", "left out {count} without an extension, such as {example}"
    DOCUMENT = "member", "left out {count} beside the media, such as {example}"
    NOT_CHOSEN = "key", "left out {count} without such a part, such as {example}"
    NO_MEDIA = (
        "record",
        "there is no image, audio or video in {count}, such as {example}. To keep only the "
        "others, pass {advice}",
    )
    DOTTED = (
        "archive",
        "in {count}, members such as {example} are parts of one record, as their names agree up "
        "to the first dot. If each is a record, pass {advice}",
    )
    BAD_DETAILS = "JSON file", "took no fields from {count}, such as {example}"
    NEW_FIELD = "field", "left out {count} that the source does not have, such as {example}"
    UNPROBED = "file", "could not probe {count} of audio or video, such as {example}"


_NOTES = (Remark.DOCUMENT, Remark.NOT_CHOSEN)  # What was asked for, or what a folder does too.


@dataclass
class Remarks:
    counts: Counter[Remark] = field(default_factory=Counter)
    first: dict[Remark, tuple[str, str]] = field(default_factory=dict)
    doubtful_labels: dict[str, None] = field(default_factory=dict)
    new_fields: set[str] = field(default_factory=set)
    _last_label: str = ""

    def add(self, remark: Remark, example: str, advice: str = "") -> None:
        self.counts[remark] += 1
        self.first.setdefault(remark, (example, advice))

    def labelled(self, label: str) -> None:
        """Take note of a label that is a folder's name."""
        if label != self._last_label and len(self.doubtful_labels) < 5:
            self._last_label = label
            if is_doubtful_label(label):
                self.doubtful_labels[label] = None

    def update(self, other: "Remarks") -> None:
        self.counts += other.counts
        self.first = other.first | self.first
        for label in other.doubtful_labels:
            self.labelled(label)

    def tell(self, manifest: Manifest) -> None:
        for remark, (example, advice) in self.first.items():
            noun, text = remark.value
            count = counted(self.counts[remark], noun)
            said = manifest.notes if remark in _NOTES else manifest.warnings
            said.append(text.format(count=count, example=example, advice=advice))
        if self.doubtful_labels:
            manifest.warnings.append(
                "the field 'label' is the name of each file's folder, and "
                f"{', '.join(map(repr, self.doubtful_labels))} may not be a class. "
                f"{option('columns')} can leave it out"
            )
