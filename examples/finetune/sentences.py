"""The examples' data: sentences of a text that every Debian and Ubuntu system has."""

from pathlib import Path

TEXT = Path("/usr/share/common-licenses/GPL-3")


def halved_sentences() -> list[tuple[str, str]]:
    """The beginning and the end of each clause of 8 to 40 words."""
    text = TEXT.read_text().replace(";", ".").replace(",", ".")
    clauses = [clause.split() for clause in text.split(".")]
    return [
        (" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :]))
        for words in clauses
        if 8 <= len(words) <= 40
    ]
