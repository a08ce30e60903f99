"""From a language model's raw reply to text that can stand in a prompt."""

import re

from wgpui_models.errors import GenerationFailed

OPEN, CLOSE = "<think>", "</think>"
_THOUGHT = re.compile(f"{OPEN}.*?(?:{CLOSE}|\\Z)", re.DOTALL)
_PREAMBLE = re.compile(
    r"\A(?:(?:sure|certainly|okay|of course)[,!.]\s*)?"
    r"(?:here(?:['’]s| is| are)\b[^\n:]*:|(?:(?:enhanced|rewritten|video|music) )?(?:prompt|lyrics|description):)\s*",
    re.IGNORECASE,
)
_DECLINED = re.compile(
    r"(?:(?:i['’]m |i am )?sorry\b|i apologi[sz]e|as an ai\b|unfortunately, i\b|(?:很|非常)?抱歉|对不起|我(?:无法|不能)"
    r"|i(?: can['’]?t| cannot| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to)\b)",
    re.IGNORECASE,
)


def without_thinking(raw: str) -> str:
    """Also where a thought was never closed, or its opening tag was in the question."""
    return _THOUGHT.sub("", raw).rpartition(CLOSE)[2]


def draft(raw: str, verse: bool) -> str:
    """What can be shown of a reply that is still being written: not half a tag, and not half a letter."""
    text = without_thinking(raw).rstrip("\ufffd")
    start = text.rfind("<")
    if start >= 0 and any(tag.startswith(text[start:]) for tag in (OPEN, CLOSE)):
        text = text[:start]
    text = _PREAMBLE.sub("", text.replace("**", "").replace("```", "").strip())
    if not verse:
        return " ".join(text.split())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.strip() for line in text.splitlines()))


def finished(raw: str, ended: bool, idea: str, verse: bool) -> str:
    """The rewrite, or a GenerationFailed that says why there is none. `ended`: the model stopped by itself."""
    text, again = draft(raw, verse), "Try again with another seed, or choose another enhancer."
    if re.fullmatch(r'"[^"]*"|“[^“”]*”', text):
        text = text[1:-1].strip()
    is_song = verse and text.count("\n") > 3  # which may well begin "I can't"
    if _DECLINED.match(text) and not (_DECLINED.match(idea) or is_song):
        raise GenerationFailed(f"The enhancer declined: “{text[:120]}” Reword the idea, or choose another enhancer.")
    if not ended:
        state = "was cut short at its length limit" if text else "was still thinking at its length limit"
        raise GenerationFailed(f"The enhancer {state}. {again}")
    said, asked = _letters(re.sub(r"\[\w[^\]\n]*\]", "", text) if verse else text), _letters(idea)
    if not said:
        raise GenerationFailed(f"The enhancer wrote nothing. {again}")
    if said in asked:
        raise GenerationFailed(f"The enhancer added nothing to your words. {again}")
    return text


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
