"""Runs code from an untrusted adapter, only under bubblewrap."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from lorascope.errors import LorascopeError

TIMEOUT_SECONDS = 5
MEMORY_BYTES = 512 << 20
FILE_BYTES = 16 << 20
NOBODY_UID = 65534
# Reached only after the last test, so code that exits early does not pass.
PASSED_STATUS = 73
_LAUNCHER = f"""
import os, resource, sys
source = sys.stdin.buffer.read().decode(errors="replace")
if os.getuid() == 0:  # The kernel does not apply the process limit to root.
    os.setgroups([]); os.setgid({NOBODY_UID}); os.setuid({NOBODY_UID})
limits = dict(AS={MEMORY_BYTES}, CPU={TIMEOUT_SECONDS}, FSIZE={FILE_BYTES}, NPROC=0, CORE=0, NOFILE=64)
for name, limit in limits.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
exec(source, dict(__name__="solution"))
os._exit({PASSED_STATUS})
"""


def _build_command(bwrap: str) -> list[str]:
    python = Path(sys.executable).resolve()
    prefix = Path(sys.base_prefix).resolve()
    # Only Python's own directories are mounted, since its prefix may be a home directory.
    mounts = ["/usr", "/lib", "/lib64", str(python), str(prefix / "lib")]
    user_options = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if os.getuid() == 0 else ["--unshare-user"]
    return [
        *(bwrap, "--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL", *user_options),
        *("--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
        *(argument for path in mounts for argument in ("--dir", str(Path(path).parent), "--ro-bind-try", path, path)),
        *("--size", str(FILE_BYTES), "--perms", "1777", "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
        *(str(python), "-I", "-S", "-c", _LAUNCHER),
    ]


def _run_to_completion(command: list[str], source: str) -> bool:
    try:
        process = subprocess.run(
            command,
            input=source.encode(errors="replace"),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return process.returncode == PASSED_STATUS


@cache
def _verify_command(bwrap: str | None) -> list[str]:
    if bwrap is None or not _run_to_completion(_build_command(bwrap), "import collections, math, re"):
        state = "is not installed" if bwrap is None else "cannot start here"
        raise LorascopeError(
            f"Generated code runs only in a sandbox, and bubblewrap {state}; use Linux with unprivileged user "
            "namespaces allowed and 'apt install bubblewrap', or choose another `metric`."
        )
    return _build_command(bwrap)


def require_sandbox() -> list[str]:
    """Return the command that runs a program from stdin, or raise if bubblewrap is unusable."""
    return _verify_command(shutil.which("bwrap"))


def run_program(source: str) -> bool:
    """Return True if `source` completes within the limits, with no network, home directory or child process."""
    return _run_to_completion(require_sandbox(), source)
