"""Numbers and names as messages spell them."""


def number(value: float | complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def size(count: float) -> str:
    """A number of bytes, in the units of PyTorch's own messages."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
