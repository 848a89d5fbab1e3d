"""Sizes, counts and untrusted text for a terminal."""


def printable(text: str) -> str:
    """Spells out line breaks, terminal escapes and the like."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def size(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    power = min((count.bit_length() - 1) // 10, 6)
    return f"{count / 1024**power:.1f} {'KMGTPE'[power - 1]}iB"


def exact_size(count: int) -> str:
    """For a figure by which someone may choose a device, where a tenth of a GiB is too coarse."""
    return f"{round(count / (1 << 20)):,} MiB" if 1 << 30 <= count < 10 << 30 else size(count)


def change(count: int) -> str:
    return f"{'+' if count > 0 else '-' if count else ''}{size(abs(count))}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
