"""Matching of image names to the dataset's videos and participants."""

import itertools
import re
import string
import unicodedata
from collections import defaultdict

from epic_common.video.ids import split_video_path
from epic_manifests.dataset import Dataset

_SEPARATOR = re.compile(f"[{re.escape(string.punctuation)} ]+")

Words = tuple[str, ...]


class OriginIndex:
    """An index of the dataset's video ids and participants.

    Names are compared word by word, ignoring case, Unicode normalisation form and separators.
    """

    def __init__(self, dataset: Dataset) -> None:
        segments = dataset.get_segments(dataset.splits)
        video_ids = {segment.video_id for segment in segments}
        self._by_full_path: dict[Words, set[str]] = defaultdict(set)
        self._by_suffix: dict[Words, set[str]] = defaultdict(set)
        for name in video_ids | {segment.participant for segment in segments}:
            for index, suffix in enumerate(_list_suffixes(split_video_path(name))):
                self._by_suffix[suffix].add(name)
                if not index:
                    self._by_full_path[suffix].add(name)
        # A directory that contains no training video is enough to identify its videos.
        training_video_ids = {segment.video_id for segment in dataset.splits.get("train", [])}
        training_directories = {
            suffix
            for video_id in training_video_ids
            for suffix in _list_suffixes(split_video_path(video_id)[:-1])
        }
        self._by_directory: dict[Words, set[str]] = defaultdict(set)
        for video_id in video_ids:
            for suffix in (
                set(_list_suffixes(split_video_path(video_id)[:-1])) - training_directories
            ):
                self._by_directory[suffix].add(video_id)

    def match_name(self, name: str) -> set[str]:
        """Return the dataset's videos and participants that a declared `name` can refer to."""
        return self._match_suffixes(_list_suffixes(split_video_path(name)))

    def match_file(self, file_name: str) -> set[str]:
        """Return the videos and participants that prefix a path component of `file_name`."""
        components = [_split_words(component) for component in split_video_path(file_name)]
        matches = set()
        path_words = tuple(itertools.chain(*components))
        starts = [0, *itertools.accumulate(map(len, components))]
        for stop in range(1, len(path_words) + 1):
            suffixes = [path_words[start:stop] for start in starts if start < stop]
            matches |= self._match_suffixes(suffixes)
            matches.update(*(self._by_directory.get(suffix, ()) for suffix in suffixes))
        return matches

    def _match_suffixes(self, suffixes: list[Words]) -> set[str]:
        """Return the names that match the `suffixes` of a path, which are ordered longest first.

        For example, rec1/world does not match rec2/world, but world matches both.
        """
        longest_match = next(
            (self._by_suffix[suffix] for suffix in suffixes if suffix in self._by_suffix), set()
        )
        return longest_match.union(*(self._by_full_path.get(suffix, ()) for suffix in suffixes))


def _split_words(component: str) -> Words:
    """Split `component` into case-folded, Unicode-normalised words."""
    casefolded_text = unicodedata.normalize(
        "NFKC", unicodedata.normalize("NFKD", component).casefold()
    )
    return tuple(filter(None, _SEPARATOR.split(casefolded_text))) or (casefolded_text,)


def _list_suffixes(components: list[str]) -> list[Words]:
    """Return the words of each suffix of the path `components`, longest first."""
    words_by_component = [_split_words(component) for component in components]
    return [
        tuple(itertools.chain(*words_by_component[start:]))
        for start in range(len(words_by_component))
    ]
