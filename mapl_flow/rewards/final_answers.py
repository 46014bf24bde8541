"""The final answer that a worked solution marks as such."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"[\s$]*+(?:,?[\s$]*+(?:and|or)|,)[\s$]*+")
_MOST_BOXES = _MOST_MARKS = 8
# Markdown's headings also start with "####", so a number must follow it, and not as in "1. Count the eggs".
_HASHES = r"####(?= *+[-$\\(*]*+\.?\d(?![\d.]*+[ ):*_-]++[A-Z]|\d*+[.):][ *_]++\S))"
_MARK = re.compile(rf"(?:{_HASHES}|^A:|(?i:<answer>|\banswer\**+(?: is\b:?|:)))[\s*]*+", re.MULTILINE)
_SENTENCE_END = re.compile(r"\n|</answer>|(?<!\b[MD]r)(?<!\bMs)(?<!\bMrs)(?<!\bProf)\.\s+(?=[A-Z])")
_MATHEMATICS = re.compile(r"[\d\\$=+^π]")
_OPINION = re.compile(r"(?:\w+ )?(?:correct|incorrect|right|wrong)\b")


def final_answer(text: str) -> str | None:
    """The last `\\boxed{...}`, or else what follows the last mark such as "####" or "answer is"."""
    if boxed := _last_boxes(text):
        return ", ".join(boxed)
    stated = [_stated_after(mark) for mark in list(_MARK.finditer(text))[-_MOST_MARKS:]]
    # "The answer is reasonable" must not hide a number, though words may be an answer too.
    values = [answer for answer in stated if _MATHEMATICS.search(answer)]
    words = [answer for answer in stated if answer and not _OPINION.match(answer)]
    return next(reversed(values or words), None)


def _stated_after(mark: re.Match[str]) -> str:
    rest = mark.string[mark.end() :]
    if display := re.match(r"\$\$.+?\$\$|\\\[.+?\\\]", rest, re.DOTALL):
        return display[0]
    is_enclosed = mark[0].startswith("<answer>") and "</answer>" in rest
    stated = rest.partition("</answer>")[0] if is_enclosed else _SENTENCE_END.split(rest, maxsplit=1)[0]
    return stated.strip().rstrip(".*! ")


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
