"""Refusing, before it starts, a request that memory cannot hold."""

from mapml.errors import InputError

_ALWAYS_FITS = 1 << 26  # bytes; not worth asking the system
_SHARE_FOR_A_TABLE = 0.25


def available() -> int:
    """The bytes that this process can still take."""
    import psutil  # slow to import

    process, room = psutil.Process(), psutil.virtual_memory().available
    if psutil.LINUX:
        used = process.memory_info()
        caps = (process.rlimit(psutil.RLIMIT_DATA)[0], used.data), (process.rlimit(psutil.RLIMIT_AS)[0], used.vms)
        room = min([room, *(cap - taken for cap, taken in caps if cap != psutil.RLIM_INFINITY)])
    return room


def fits(size: float) -> bool:
    return size <= _ALWAYS_FITS or size <= available()


def is_roomy(size: float) -> bool:
    """Whether a table of `size` bytes leaves room to work."""
    return fits(size / _SHARE_FOR_A_TABLE)


def require(size: float, request: str, remedy: str) -> None:
    if not fits(size):
        raise InputError(
            f"{request} would take {size / 1e9:,.1f} GB, but {available() / 1e9:,.1f} GB is free. {remedy}"
        )
