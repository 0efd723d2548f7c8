"""Windows' side of the calls in this package. Their callers say what each is for."""

import ctypes
import io
import msvcrt
import os
import stat
import struct
import sys
import threading
import time
import winreg
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import IO, Any, NamedTuple

assert sys.platform == "win32"  # On other systems, mypy stops here.

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32")
_kernel.CreateFileW.restype = _kernel.CreateJobObjectW.restype = c_void_p
_THIS_PROCESS = _INVALID_HANDLE = c_void_p(-1)
_seeking = threading.Lock()

# ---- Files ----


def open_renamable(path: str, flags: int) -> int:
    read_and_write = 0xC0000000
    share_all = 7
    open_existing = 3
    open_always = 4
    creation = open_always if flags & os.O_CREAT else open_existing
    handle = _kernel.CreateFileW(path, c_uint32(read_and_write), share_all, None, creation, 0, None)
    if handle == _INVALID_HANDLE.value:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)


def lock(file: IO[Any], wait: bool) -> bool:
    """A lock keeps others from reading the bytes that it covers, so it takes one far past the end.
    It polls, since Ctrl-C would not end the system's own wait."""
    exclusive_at_once = 3
    lock_violation = 33
    overlapped = (c_uint64 * 4)(0, 0, 1 << 62, 0)
    while not _kernel.LockFileEx(_handle(file.fileno()), exclusive_at_once, 0, 1, 0, overlapped):
        if (code := ctypes.get_last_error()) != lock_violation:
            raise ctypes.WinError(code)
        if not wait:
            return False
        time.sleep(0.05)
    return True


def change_time(file: IO[bytes]) -> int:
    """Python's st_ctime is the time of creation here."""
    basic_information = 0
    times = (c_uint64 * 5)()
    _kernel.GetFileInformationByHandleEx(
        _handle(file.fileno()), basic_information, times, ctypes.sizeof(times)
    )
    return int(times[3])


def copy_access_list(source: Path, target: Path) -> None:
    """It does nothing on a file system that has no such lists."""
    access_list = 4
    size = c_uint32()
    _security.GetFileSecurityW(str(source), access_list, None, 0, byref(size))
    descriptor = ctypes.create_string_buffer(size.value)
    if _security.GetFileSecurityW(str(source), access_list, descriptor, size, byref(size)):
        _security.SetFileSecurityW(str(target), access_list, descriptor)


def read_at(file: IO[bytes], memory: memoryview, offset: int) -> int:
    assert isinstance(file, io.BufferedIOBase)
    with _seeking:
        file.seek(offset)
        return file.readinto(memory)


def write_at(file: IO[bytes], content: memoryview, offset: int) -> None:
    with _seeking:
        file.seek(offset)
        file.write(content)


def unread_stdin_bytes() -> int:
    if stat.S_ISREG((about := os.fstat(0)).st_mode):
        return about.st_size - os.lseek(0, 0, os.SEEK_CUR)
    _kernel.PeekNamedPipe(_handle(0), None, 0, None, byref(count := c_uint32()), None)
    return count.value


def is_console(descriptor: int) -> bool:
    return bool(_kernel.GetConsoleMode(_handle(descriptor), byref(c_uint32())))


def _handle(descriptor: int) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(descriptor))


# ---- Memory and cores ----


class Memory(NamedTuple):
    physical: int
    available: int
    committable: int  # It counts what other programs could give up to the page file.


def memory() -> Memory:
    status = (c_uint64 * 8)(64)  # A MEMORYSTATUSEX starts with its own size.
    _kernel.GlobalMemoryStatusEx(status)
    return Memory(status[1], status[2], status[4])


def cpu_name() -> str:
    path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()


def core_classes() -> list[int]:
    """Returns the efficiency class of each physical core that the affinity mask allows. A faster
    core has a higher one."""
    cores_only = 0
    size = c_uint32()
    _kernel.GetLogicalProcessorInformationEx(cores_only, None, byref(size))
    records = ctypes.create_string_buffer(size.value)
    _kernel.GetLogicalProcessorInformationEx(cores_only, records, byref(size))
    _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(allowed := c_size_t()), byref(c_size_t()))
    classes = []
    offset = 0
    while offset < size.value:
        length, efficiency, mask = struct.unpack_from("<4xIxB22xQ", records, offset)
        # A process that spans several groups of 64 processors has no mask.
        if mask & allowed.value or not allowed.value:
            classes.append(efficiency)
        offset += length
    return classes


class Job:
    """Limits the memory of this process, and keeps a crash from opening a dialog."""

    def __init__(self) -> None:
        self._handle = c_void_p(_kernel.CreateJobObjectW(None, None))
        _kernel.AssignProcessToJobObject(self._handle, _THIS_PROCESS)

    def limit(self, more_bytes: int | None) -> None:
        extended_limits = 9
        process_memory = 0x100
        die_on_exception = 0x400
        counters = (c_uint64 * 9)()  # Its eighth is the committed bytes.
        _kernel.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, ctypes.sizeof(counters))
        limits = (c_uint64 * 18)()  # It is a JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
        limits[2] = die_on_exception if more_bytes is None else die_on_exception | process_memory
        limits[14] = counters[7] + (more_bytes or 0)
        _kernel.SetInformationJobObject(
            self._handle, extended_limits, limits, ctypes.sizeof(limits)
        )
