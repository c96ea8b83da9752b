"""Local folders that behave as mounted buckets and network file systems do."""

import builtins
import errno
import os


def without_rename(monkeypatch, folder, *, overwrites=True):
    """Like Mountpoint for S3, which has no links and no rename, and may not replace a file."""

    def refusing(call, code, refuses=lambda *args, **options: True):
        def checked(path, *args, **options):
            is_inside = isinstance(path, str) and path.startswith(str(folder))
            if is_inside and refuses(path, *args, **options):
                raise OSError(code, os.strerror(code), path)
            return call(path, *args, **options)

        return checked

    def replaces(path, mode="r", *args, **options):
        return "w" in mode and os.path.exists(path)

    monkeypatch.setattr(os, "link", refusing(os.link, errno.EPERM))
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name), errno.ENOSYS))
    if not overwrites:
        monkeypatch.setattr(builtins, "open", refusing(open, errno.EPERM, replaces))
