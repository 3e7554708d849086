"""An interpreter that runs no cell, and is forked into each new Bubblewrap sandbox.

See "Templates" in docs/internals/kernels.md.

template ── clone ──▶ PID 1 of new namespaces ── exec ──▶ guest
                        └── fork ──▶ kernel, which waits for the guest to give it its descriptors
"""

from __future__ import annotations

import _socket
import builtins
import ctypes
import gc
import os
import struct
from _signal import SIG_DFL, SIG_IGN, SIGCHLD, signal  # type: ignore[import-not-found]

from . import immortal, plain, script, seeds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CONTROL_FD = 3
MAX_FDS = 16
MAX_MESSAGE_BYTES = 1 << 16
NEW_USER, NEW_PID, NEW_NET = 0x10000000, 0x20000000, 0x40000000
NEW_MOUNT, NEW_CGROUP, NEW_UTS, NEW_IPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
NO_SUID, NO_DEV, NO_EXEC = 2, 4, 8
SET_SECCOMP, SECCOMP_FILTER, DROP_BOUNDING_CAPABILITY = 22, 2, 24
CAPABILITIES_V3 = 0x20080522
SET_INTERFACE_FLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49

libc = ctypes.PyDLL(None, use_errno=True)  # It keeps the interpreter's lock across a call, as a clone needs.
libc.syscall.argtypes = [ctypes.c_long] * 6
libc.prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
libc.mount.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p]
libc.ioctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p]
unshare, capset, fork, execve = libc.unshare, libc.capset, libc.fork, libc.execve
before_fork, after_fork = libc.PyOS_BeforeFork, libc.PyOS_AfterFork_Child
before_fork.restype = after_fork.restype = None
libc.strdup.restype = ctypes.c_void_p
_highest_fd = 0


def _check(outcome: int, step: str) -> int:
    if outcome < 0:
        raise OSError(f"{step}: {os.strerror(ctypes.get_errno())}")
    return outcome


def _receive(channel: _socket.socket) -> tuple[bytes, list[int]]:
    data, extras, _, _ = channel.recvmsg(MAX_MESSAGE_BYTES, _socket.CMSG_SPACE(4 * MAX_FDS))
    if not data:
        os._exit(0)
    return data, [fd for _, _, packed in extras for fd in memoryview(packed).cast("i")]


def _keep_only(fds: list[int]) -> None:
    """Moves fds[i] to descriptor i, and closes all others, which would be shared with the template's other
    sandboxes."""
    spare = max(*fds, len(fds)) + 1
    for index, fd in enumerate(fds):
        os.dup2(fd, spare + index)
    for index in range(len(fds)):
        os.dup2(spare + index, index)
    os.closerange(len(fds), max(spare + len(fds), _highest_fd + 1))


def _write(path: str, text: bytes) -> None:
    fd = os.open(path, os.O_WRONLY)
    os.write(fd, text)
    os.close(fd)


def _complain(fd: int, text: str) -> None:
    try:
        os.write(fd, text.encode())
    except OSError:  # The worker has stopped waiting.
        return


def _mount(kind: bytes, path: bytes, flags: int, options: bytes) -> None:
    _check(libc.mount(kind, path, kind, NO_SUID | flags, options), "mount")


def _filter_calls(code: bytes) -> None:
    program = struct.pack("HP", len(code) // 8, ctypes.cast(ctypes.c_char_p(code), ctypes.c_void_p).value)
    _check(libc.prctl(SET_SECCOMP, SECCOMP_FILTER, program, 0, 0), "seccomp")


def _isolate(setup: dict[str, Any], order: dict[str, Any], joins: list[int]) -> None:
    """Isolates this process as Bubblewrap would. Only the writable folders, /proc and /dev/pts are mounted anew: the
    rest of the root is read-only, and so can be shared."""
    for fd in joins:
        os.write(fd, b"0")
    _write("/proc/self/uid_map", setup["map"])
    _write("/proc/self/gid_map", setup["map"])
    _check(unshare(NEW_MOUNT | NEW_CGROUP | NEW_UTS | NEW_IPC | (0 if setup["network"] else NEW_NET)), "unshare")
    os.setsid()
    _mount(b"proc", b"/proc", NO_DEV | NO_EXEC, b"")
    _mount(b"devpts", b"/dev/pts", NO_EXEC, b"newinstance,ptmxmode=0666,mode=620")
    for path, mode in (b"/workspace", b"755"), (b"/tmp", b"1777"), (b"/dev/shm", b"1777"):
        _mount(b"tmpfs", path, NO_DEV, b"mode=%s,size=%d" % (mode, order["disk_bytes"]))
    os.chdir("/workspace")
    if not setup["network"]:
        probe = _socket.socket()
        _check(
            libc.ioctl(probe.fileno(), SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", UP_LOOPBACK_RUNNING)), "lo"
        )
        probe.close()
    capability = 0
    while libc.prctl(DROP_BOUNDING_CAPABILITY, capability, None, 0, 0) == 0:
        capability += 1
    _check(capset(struct.pack("Ii", CAPABILITIES_V3, 0), bytes(24)), "give up capabilities")
    _filter_calls(setup["filter"])


def _c_texts(texts: list[str]) -> bytes:
    """An array for execve(), whose texts are never freed."""
    return struct.pack(f"{len(texts) + 1}P", *[libc.strdup(text.encode()) for text in texts], 0)


def _become_kernel(guest: _socket.socket) -> None:
    code, fds = _receive(guest)
    guest.detach()
    _keep_only(fds)
    os.setsid()
    _filter_calls(code)
    seeds.renew()


def _become_sandbox(setup: dict[str, Any], order: dict[str, Any], fds: list[int]) -> None:
    """Returns only in the kernel."""
    report, joins, passed = fds[0], fds[1 : 1 + order["joins"]], fds[1 + order["joins"] :]
    try:
        signal(SIGCHLD, SIG_DFL)
        _isolate(setup, order, joins)
        theirs, ours = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        _keep_only([*passed, theirs.detach(), ours.detach(), report])
        guest_fd, report = len(passed) + 1, len(passed) + 2
        os.set_inheritable(guest_fd, False)
        os.set_inheritable(report, False)
        program = order["argv"][0].encode()
        argv = _c_texts([*order["argv"], "--kernel-fd", str(len(passed))])
        # After a fork, each side copies every page that it writes, so the parent does as little as possible.
        before_fork()
        if _check(fork(), "fork"):
            os.write(report, b"ok")
            _check(execve(program, argv, setup["environment"]), "start the guest")
        after_fork()
        os.closerange(3, guest_fd)
        os.close(report)
        _become_kernel(_socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, guest_fd))
    except BaseException as error:
        _complain(report if os.getpid() == 1 else 2, str(error))
        os._exit(1)


def _preload(names: list[str]) -> list[str]:
    missing = []
    for name in names:
        try:
            builtins.__import__(name)
        except Exception:
            missing.append(name)
    return missing


def _prepare(control: _socket.socket) -> dict[str, Any]:
    global _highest_fd
    setup: dict[str, Any] = plain.decode(_receive(control)[0])
    setup.update(filter=bytes.fromhex(setup["filter"]), map=b"%d %d 1" % (os.getuid(), os.getuid()))
    setup["environment"] = _c_texts([f"PATH={setup['path']}"])
    if setup["for_sessions"]:  # Import these now, or the first save would cost each fork 4 MB and 20 ms.
        __import__(f"{__package__}.checkpoint")
        __import__(f"{__package__}.reducers")
    script.note_modules()
    immortal.mark_all()
    missing = _preload(setup["preload"])
    # A raw clone runs no library's fork handlers. So if a preloaded module has started threads, the template goes on in
    # a forked child, which has one thread and holds no lock.
    if len(os.listdir("/proc/self/task")) > 1 and (child := os.fork()):
        control.close()
        os.waitpid(child, 0)
        os._exit(0)
    with open("/proc/self/smaps", "rb") as maps:  # `sh` is a shared mapping that is writable, or can be made so.
        if any(line.startswith(b"VmFlags:") and b"sh" in line.split() for line in maps):
            _complain(2, "a preloaded module holds shared memory, which would join its sandboxes")
            os._exit(1)  # sys.exit() would close the socket first, and the worker reads the reason then.
    _highest_fd = max(map(int, os.listdir("/proc/self/fd"))) + 2 * MAX_FDS
    signal(SIGCHLD, SIG_IGN)
    gc.collect()
    gc.freeze()  # Or each fork's first collection would copy every page.
    control.send(plain.encode({"missing": missing}, MAX_MESSAGE_BYTES))
    return setup


def serve() -> None:
    """Returns only in the kernel of a new sandbox, with descriptors 0 to 4 as the guest would have set them."""
    control = _socket.socket(fileno=CONTROL_FD)
    setup = _prepare(control)
    control.settimeout(setup["idle_s"])
    while True:
        try:
            message, fds = _receive(control)
        except OSError:
            os._exit(0)
        order = plain.decode(message)
        pid = libc.syscall(setup["clone"], NEW_USER | NEW_PID | SIGCHLD, 0, 0, 0, 0)
        if pid == 0:
            control.close()
            _become_sandbox(setup, order, fds)
            return
        if pid < 0:
            _complain(fds[0], f"clone: {os.strerror(ctypes.get_errno())}")
        for fd in fds:
            os.close(fd)
