"""Font fallback by glyph coverage. Pillow draws with one font, and has no fallback."""

import functools
import importlib.resources
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import ImageFont, features

from epic_common.errors import EpicError

# Pillow's built-in font has no accented letters.
_DEFAULT_FONT = str(importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf")
# These fonts map every code point, but draw placeholders or do not support shaping.
_UNUSABLE_FONTS = re.compile("lastresort|unifont|adobeblank", re.IGNORECASE)
_ZERO_WIDTH = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
_VIRAMA_CLASS = 9

FontRun = tuple[str, str]
"""A substring and the path of the font that renders it."""


def check_font_coverage(texts: Iterable[str], font: Path | None = None) -> None:
    """Raise `EpicError` if `font` is unreadable, or no available font covers one of `texts`."""
    for text in ("", *texts):
        split_font_runs(text, font)


@functools.lru_cache(4096)
def split_font_runs(text: str, font: Path | None = None) -> tuple[FontRun, ...]:
    """Split `text` into font runs, from left to right. `font` precedes the installed fonts."""
    if font and not _read_code_points(str(font)):
        raise EpicError(
            f"{font} is not a font file. Set data.font, or --font, to a .ttf or .otf file."
        )
    text = unicodedata.normalize("NFC", re.sub(r"[\s\x00-\x1f\x7f-\x9f]", " ", text))
    if not features.check("raqm") and any(map(_is_complex_script, text)):
        raise EpicError(
            f"Cannot draw {text!r}: Pillow requires FriBiDi for shaping and text direction. "
            "Install it with `apt install libfribidi0` or `conda install fribidi`."
        )
    if _has_glyphs(preferred_font := str(font or _DEFAULT_FONT), text):
        return ((text, preferred_font),)
    runs = [(word, _find_font(word, text, preferred_font)) for word in _split_by_script(text)]
    # Reverse each sequence of right-to-left words, with the spaces and numbers between them.
    for match in re.finditer("R(?:[RN]*R)?", "".join(_get_direction(word) for word, _ in runs)):
        runs[match.start() : match.end()] = reversed(runs[match.start() : match.end()])
    return tuple(runs)


@functools.lru_cache(256)
def load_font(path: str, font_size: int) -> ImageFont.FreeTypeFont:
    """Return the font at `path`, with `font_size` in pixels."""
    return ImageFont.truetype(path, font_size)


def _find_font(word: str, text: str, preferred_font: str) -> str:
    """Return the path of the first font that covers `word`. `text` is for the error message."""
    for path in _iter_candidate_fonts(preferred_font):
        if _has_glyphs(path, word):
            return path
    character_name = unicodedata.name(word[0], f"U+{ord(word[0]):04X}")
    family = f"Noto Sans {character_name.split()[0].title()}"
    if unicodedata.east_asian_width(word[0]) in "WFH":
        family = "Noto Emoji" if unicodedata.category(word[0]) == "So" else "Noto Sans CJK"
    raise EpicError(
        f"Cannot draw {text!r}: no installed font covers {word!r}. Install a font such as "
        f"{family} (`apt install fonts-noto-core fonts-noto-cjk`), or specify a font file with "
        "data.font, or with --font for `epic predict`."
    )


def _iter_candidate_fonts(preferred_font: str) -> Iterator[str]:
    yield from (preferred_font, _DEFAULT_FONT)
    yield from _list_installed_fonts()


@functools.cache
def _list_installed_fonts() -> list[str]:
    """Return the paths of the usable system fonts, regular sans-serif faces first.

    Matplotlib's cached font list is not used, because it omits newly installed fonts.
    """
    from matplotlib.font_manager import findSystemFonts

    def get_sort_key(path: str) -> tuple[bool, bool, int, str]:
        file_stem = Path(path).stem.lower()
        style_match = re.search("bold|italic|oblique|light|thin|black|condensed", file_stem)
        return bool(style_match), "sans" not in file_stem, len(file_stem), path

    return sorted(
        (path for path in findSystemFonts() if not _UNUSABLE_FONTS.search(Path(path).name)),
        key=get_sort_key,
    )


@functools.cache
def _read_code_points(path: str) -> frozenset[int]:
    """Return the code points that the font at `path` maps, or none if it is not a scalable font."""
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(path)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(face.get_charmap() if face.scalable else ())


def _has_glyphs(path: str, text: str) -> bool:
    return _read_code_points(path).issuperset(map(ord, _ZERO_WIDTH.sub("", text)))


def _split_by_script(text: str) -> list[str]:
    """Split `text` into substrings of one script each. Shaping requires one font per substring."""
    scripts: list[object] = []
    for index, character in enumerate(text):
        category = unicodedata.category(character)
        if scripts and (category[0] == "M" or category == "Cf"):
            scripts.append(scripts[-1])
        elif unicodedata.east_asian_width(character) == "W":
            scripts.append(index)  # Ideographs and syllables require no shaping.
        elif character.isascii():
            scripts.append(character == " ")
        else:
            scripts.append(unicodedata.name(character, "").partition(" ")[0])
    groups = itertools.groupby(zip(scripts, text, strict=True), lambda pair: str(pair[0]))
    return ["".join(character for _, character in group) for _, group in groups]


def _get_direction(word: str) -> str:
    """Return "R" if `word` is right-to-left, "L" if it is left-to-right, and "N" if neutral."""
    bidi_classes = set(map(unicodedata.bidirectional, word))
    return "R" if bidi_classes & {"R", "AL"} else "L" if "L" in bidi_classes else "N"


def _is_complex_script(character: str) -> bool:
    is_indic = (
        unicodedata.category(character) == "Mc" or unicodedata.combining(character) == _VIRAMA_CLASS
    )
    return is_indic or _get_direction(character) == "R"
