"""Reading start images, and writing and reading videos."""

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3")
