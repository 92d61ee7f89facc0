"""A project of untrimmed videos.

The tint's colour encodes the noun, and the half of the frame that is tinted encodes the verb.
"""

import numpy as np

from helpers.projects import HEADER, Project
from helpers.stacks import write_preset
from helpers.videos import steady, texture, write_video

ACTIONS = [("cut", "tomato"), ("wash", "leek"), ("wash", "plum"), ("cut", "leek")]
NOUNS = ("tomato", "leek", "plum")


def script(seed):
    """Return the (start, stop, verb, noun) of each action for the random `seed`, with gaps."""
    rng = np.random.default_rng(seed)
    time = 0
    actions = []
    for index in rng.permutation(len(ACTIONS)):
        start = time + rng.choice([1, 1.5])
        time = start + rng.choice([2, 2.5, 3])
        actions.append((float(start), float(time), *ACTIONS[index]))
    return actions


def create_renderer(seed):
    """Return a function that renders the frame at a timestamp, for the actions of `seed`."""
    actions = script(seed)
    scene = texture(64, 96, 0, grain=16) // 3

    def render_frame(time):
        label = next((action[2:] for action in actions if action[0] <= time < action[1]), None)
        if not label:
            return np.roll(scene + 30, round(5 * time), axis=1)
        image = np.roll(scene, round(60 * time), axis=1)
        image[slice(32) if label[0] == "cut" else slice(32, None), :, NOUNS.index(label[1])] += 150
        return image

    return render_frame


def make_untrimmed_project(directory):
    """Create a project in `directory` whose videos V0 to V3 are `train`, and V4 is `val`."""
    tables = {"train": [], "val": []}
    for seed in range(5):
        actions = script(seed)
        write_video(
            directory / f"videos/V{seed}.mp4", steady(20, actions[-1][1] + 1), create_renderer(seed)
        )
        tables["val" if seed == 4 else "train"] += [
            ",".join(map(str, (f"V{seed}_{index}", f"V{seed}", *action)))
            for index, action in enumerate(actions)
        ]
    for split, rows in tables.items():
        (directory / f"{split}.csv").write_text("\n".join([f"{HEADER},verb,noun", *rows, ""]))
    write_preset(directory)
    return Project(directory)
