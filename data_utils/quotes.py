"""Folding curly quotation marks to ASCII, as the texts of the 2021 GLM models were."""

FOLDED_QUOTES = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "-"}


def fold_quotes(text: str) -> str:
    """Replace curly quotation marks and en dashes with their ASCII forms."""
    for curly, plain in FOLDED_QUOTES.items():
        text = text.replace(curly, plain)
    return text
