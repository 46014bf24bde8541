"""The final answer that a worked solution marks as such."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"[\s$]*+(?:,?[\s$]*+(?:and|or)|,)[\s$]*+")
_MOST_BOXES = 8
# Markdown's headings also start with "####", so a number must follow it.
_MARK = re.compile(
    r"(?:####(?= *+[-$\\(]*+\.?\d(?![\d.]*+ +[A-Z]))|^A:|(?i:\banswer\**+(?: is\b:?|:)))[\s*]*+", re.MULTILINE
)


def final_answer(text: str) -> str | None:
    """The last `\\boxed{...}`, or else what follows the last "####", "A:", "Answer:" or "answer is"."""
    if boxed := _last_boxes(text):
        return ", ".join(boxed)
    marks = list(_MARK.finditer(text))
    if not marks:
        return None
    stated = text[marks[-1].end() :]
    if display := re.match(r"\$\$.+?\$\$|\\\[.+?\\\]", stated, re.DOTALL):
        return display[0]
    sentence = re.split(r"\n|\.\s+(?=[A-Z])", stated, maxsplit=1)[0]
    return sentence.strip().rstrip(".*! ") or None


def _last_boxes(text: str) -> list[str]:
    """The last box, and those before it that only a comma, "and" or "or" divide from it."""
    contents: list[str] = []
    following = len(text)
    for box in reversed(list(_BOX.finditer(text))[-_MOST_BOXES:]):
        end = _closing_brace(text, box.end())
        if contents and not (end and _BETWEEN_BOXES.fullmatch(text, end, following)):
            break
        if end and (content := text[box.end() + 1 : end - 1].strip()):
            contents.insert(0, content)
            following = box.start()
    return list(dict.fromkeys(contents))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.end()
    return None
