"""Tells whether a file lies on a network file system."""

import os
from pathlib import PurePath

_NETWORK_TYPES = frozenset(
    {"9p", "afpfs", "afs", "beegfs", "ceph", "cifs", "davfs", "glusterfs", "gpfs", "lustre", "ncpfs", "nfs", "nfs4"}
    | {"ocfs2", "gfs2", "panfs", "smb3", "smbfs", "vboxsf", "virtiofs", "webdav", "wekafs"}
    # Nothing says what is behind these, and it is often a server, as with sshfs or a mounted bucket.
    | {"fuse", "macfuse", "osxfuse"}
)

_is_network_device: dict[int, bool] = {}


def is_on_network(path: str, device: int) -> bool:
    """Return whether a file is on a network file system. The mounts are listed once for each `st_dev`."""
    if device not in _is_network_device:
        _is_network_device[device] = _has_network_mount(os.path.realpath(path))
    return _is_network_device[device]


def _has_network_mount(path: str) -> bool:
    import psutil

    if path.startswith("\\\\"):  # A share on Windows need not have a drive letter.
        return True
    try:
        mounts = [each for each in psutil.disk_partitions(all=True) if PurePath(path).is_relative_to(each.mountpoint)]
    except OSError:
        return True  # Reading is always safe.
    if not mounts:
        return False
    # Of several mounts at one point, the last hides the others.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint))
    if mount.fstype == "fuse.fuse-overlayfs":  # This is a rootless container's own disk.
        return False
    return mount.fstype.lower().partition(".")[0] in _NETWORK_TYPES or "remote" in mount.opts.split(",")
