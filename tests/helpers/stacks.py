"""A project with the `own-data` preset and tiny encoders. The tint of a video encodes its noun."""

import re

from epic_workflow.init_config import read_template
from helpers.encoders import save_encoder, save_siglip
from helpers.projects import HEADER, Project

NOUNS = ("tomato", "leek", "plum")
VERBS = ("cut", "wash", "wash")


def make_stack_project(directory):
    """Create three participants, each with a two-segment video per noun. P2 is the `val` split."""
    project = Project(directory)
    tables = {"train": [], "val": []}
    for index in range(9):
        participant, noun = divmod(index, 3)
        project.write_scene(video_id := f"P{participant}_{noun}", index, seconds=3)
        tables["val" if participant == 2 else "train"] += [
            f"{video_id}{suffix},{video_id},{times},{VERBS[noun]},{NOUNS[noun]},P{participant}"
            for suffix, times in {"a": "0.2,1.2", "b": "1.5,2.8"}.items()
        ]
    for split, rows in tables.items():
        text = "\n".join([f"{HEADER},verb,noun,participant_id", *rows, ""])
        (directory / f"{split}.csv").write_text(text)
    write_preset(directory)
    return project


def write_preset(directory):
    """Write tiny encoders to `directory`, and an `epic.toml` with the `own-data` preset."""
    save_encoder(
        directory / "video", auto_class="AutoModelForVideoClassification", num_pooler_layers=1
    )
    save_siglip(directory / "images")
    preset = read_template("own-data.toml")
    for pattern, replacement in {
        r'"facebook/.*"': '"video"',
        r'"google/.*"': '"images"',
        r"crop = \d+": "crop = 32",
    }.items():
        preset = re.sub(pattern, replacement, preset)
    data_table = '[data]\nsplits = { train = "train.csv", val = "val.csv" }\n\n'
    (directory / "epic.toml").write_text(data_table + preset)
