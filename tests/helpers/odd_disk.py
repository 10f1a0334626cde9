"""A disk with a quirk, through FUSE: `ignores-case` as a Mac's does, `no-links` as exFAT has, or `plain`.

Run as a program, it serves one folder at another. That needs Debian's python3-fusepy, and so Debian's Python.
"""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import time
import unicodedata

STATUS_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_ino")
TIME_FIELDS = ("st_atime", "st_mtime", "st_ctime")
UTIME_NOW = 2**30 - 1


class Unavailable(Exception):
    pass


@contextlib.contextmanager
def mounted(folder, quirk):
    """Make an empty folder such a disk while the block runs."""
    if not shutil.which("fusermount"):
        raise Unavailable("there is no fusermount, without which a FUSE disk cannot be taken away again")
    backing = folder.with_name(folder.name + "-backing")
    backing.mkdir()
    argv = ["/usr/bin/python3", __file__, quirk, backing, folder]
    with subprocess.Popen(argv, env={"PATH": "/usr/bin:/bin"}, stderr=subprocess.PIPE) as server:
        try:
            while not os.path.ismount(folder):
                if server.poll() is not None:
                    raise Unavailable(f"cannot mount a FUSE disk here: {server.stderr.read().decode()[-200:]}")
                time.sleep(0.02)
            yield
        finally:
            subprocess.run(["fusermount", "-uzq", folder])
            server.kill()


def comparable(name):
    return unicodedata.normalize("NFD", name).casefold()


class Disk:
    """Each of FUSE's operations, passed on to the backing folder."""

    def __init__(self, quirk, backing):
        self.quirk = quirk
        self.backing = backing

    def find(self, path):
        if path == "/":
            return self.backing
        folder, name = os.path.split(path)
        folder = self.find(folder)
        if self.quirk == "ignores-case" and os.path.isdir(folder) and not os.path.lexists(f"{folder}/{name}"):
            name = {comparable(stored): stored for stored in os.listdir(folder)}.get(comparable(name), name)
        return f"{folder}/{name}"

    def getattr(self, path, handle=None):
        status = os.lstat(self.find(path)) if path else os.fstat(handle)
        fields = {name: getattr(status, name) for name in STATUS_FIELDS}
        return fields | {name: getattr(status, name + "_ns") for name in TIME_FIELDS}

    def readdir(self, path, _):
        return os.listdir(self.find(path))

    def create(self, path, mode):
        return os.open(self.find(path), os.O_CREAT | os.O_RDWR, mode)

    def open(self, path, flags):
        return os.open(self.find(path), flags)

    def read(self, _, size, offset, handle):
        return os.pread(handle, size, offset)

    def write(self, _, data, offset, handle):
        return os.pwrite(handle, data, offset)

    def release(self, _, handle):
        os.close(handle)

    def truncate(self, path, size, _=None):
        os.truncate(self.find(path), size)

    def mkdir(self, path, mode):
        os.mkdir(self.find(path), mode)

    def rmdir(self, path):
        os.rmdir(self.find(path))

    def unlink(self, path):
        os.unlink(self.find(path))

    def chmod(self, path, mode):
        os.chmod(self.find(path), mode)

    def chown(self, path, user, group):
        os.lchown(self.find(path), user, group)

    def readlink(self, path):
        return os.readlink(self.find(path))

    def symlink(self, path, text):
        os.symlink(text, self.find(path))

    def link(self, path, source):
        if self.quirk == "no-links":
            raise OSError(errno.EPERM, "no hard links")
        os.link(self.find(source), self.find(path))

    def rename(self, old, new):
        is_respelling = self.find(old) == self.find(new)
        respelled = os.path.join(os.path.dirname(self.find(new)), os.path.basename(new))
        os.rename(self.find(old), respelled if is_respelling else self.find(new))

    def utimens(self, path, times=None):
        if not times or times[1] == UTIME_NOW:
            times = (time.time_ns(), time.time_ns())
        os.utime(self.find(path), ns=times, follow_symlinks=False)

    def statfs(self, _):
        disk = os.statvfs(self.backing)
        return {name: getattr(disk, name) for name in ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail")}


if __name__ == "__main__":
    import fusepy

    class Served(Disk, fusepy.Operations):
        use_ns = True

    timeouts = dict.fromkeys(("attr_timeout", "entry_timeout", "negative_timeout"), 0)
    disk = Served(*sys.argv[1:3])
    fusepy.FUSE(disk, sys.argv[3], foreground=True, nothreads=True, use_ino=True, hard_remove=True, **timeouts)
