"""Numbers as the page and the commands write them."""


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes} min {whole_seconds:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def audio_length(seconds: float) -> str:
    minutes, rest = divmod(round(seconds, 2), 60)
    return f"{minutes:.0f} min {round(rest, 2):g} s".removeprefix("0 min ").removesuffix(" 0 s")


def audio_shape(seconds: float, rate: int, channels: int) -> str:
    return f"{audio_length(seconds)} of {rate / 1000:g} kHz {'mono' if channels == 1 else 'stereo'}"


def file_size(size: float) -> str:
    """Decimal units, as the Hugging Face hub shows them."""
    return f"{size / 1e9:.1f} GB" if size >= 999.95e6 else f"{size / 1e6:.1f} MB"


def memory_size(size: float) -> str:
    """Binary units, as nvidia-smi shows them."""
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
