"""Reading the user's pictures, tracks and videos, and writing and exporting ours."""

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".3gp")
EXPORTS = {".mp4": "MP4", ".webm": "WebM", ".gif": "GIF", ".zip": "PNG frames"}
SETTINGS_SUFFIXES = (*EXPORTS, ".png", *AUDIO_SUFFIXES)  # of the files that carry settings
