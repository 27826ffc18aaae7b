"""Measures the length of text in any script, including those in which spaces do not delimit words."""

import unicodedata

import regex

# Approximate lengths in Latin letters.
LETTERS_PER_WIDE_CHARACTER = 3
LETTERS_PER_WORD = 6
# Letters of scripts in which a word can end at any character: Unicode's line-breaking classes for Thai, Lao, Khmer,
# Myanmar, ideographs, kana and Brahmic syllables, and Hangul, whose particles attach to the preceding word.
UNSPACED = r"[[\p{lb=SA}\p{lb=ID}\p{lb=CJ}\p{lb=NS}\p{lb=AK}\p{lb=AS}\p{Hangul}]&&[\p{L}\p{N}]]"
_UNSPACED_PATTERN = regex.compile(UNSPACED, regex.V1)


def is_unspaced(text: str) -> bool:
    """Return whether `text` has a letter of a script in which spaces do not delimit words."""
    return not text.isascii() and _UNSPACED_PATTERN.search(text) is not None


def measure_length(text: str) -> int:
    """Return the approximate length of `text` in Latin letters. An ideograph or a syllable counts as several."""
    wide_count = sum(unicodedata.east_asian_width(letter) == "W" for letter in _UNSPACED_PATTERN.findall(text))
    return len(text) + (LETTERS_PER_WIDE_CHARACTER - 1) * wide_count


def count_words(text: str) -> int:
    """Return the number of words in `text`, estimated from its length in a script without spaces."""
    unspaced_parts = ("".join(_UNSPACED_PATTERN.findall(part)) for part in unicodedata.normalize("NFC", text).split())
    return sum(max(measure_length(part) // LETTERS_PER_WORD, 1) for part in unspaced_parts)
