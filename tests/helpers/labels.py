"""Helpers that write small label files and load them as datasets."""

from epic_common.config_file import parse_data_config
from epic_manifests.dataset import load_dataset

TIME_HEADER = "video_id,start_timestamp,stop_timestamp"


def write_file(directory, file_name, content):
    """Write `content`, which is text or bytes, to `directory / file_name`; return the path."""
    path = directory / file_name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load_labels(directory, train=None, val=None, **settings):
    """Load a dataset from the CSV texts `train` and `val`, or from `splits` in `settings`."""
    texts = {name: text for name, text in {"train": train, "val": val}.items() if text}
    splits = {name: write_file(directory, f"{name}.csv", text) for name, text in texts.items()}
    return load_dataset(parse_data_config({"splits": splits, **settings}, directory))


def list_rows(dataset, split="train"):
    """Return the video id, start, stop and class names of each segment of `split`."""
    return [
        (
            segment.video_id,
            segment.start,
            segment.stop,
            *(
                segment.get_class_name(task, names)
                for task, names in dataset.classes.items()
                if names
            ),
        )
        for segment in dataset.get_split(split)
    ]
