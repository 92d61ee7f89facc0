"""Viterbi decoding of the most probable sequence of actions and pauses."""

import numpy as np
from numpy.typing import NDArray

_BEAM_WIDTH = 16
"""The number of states that a new action may follow. Decoding is exact up to this many classes."""


def decode_viterbi(
    logits: NDArray[np.float32], transitions: NDArray[np.float32], switch_cost: float
) -> NDArray[np.intp]:
    """Return each step's class (steps,) for `logits` (steps, classes + 1).

    The last class is background. Starting or stopping an action costs half of `switch_cost`.
    `transitions` (classes, classes) contains the score for one action after another, whether or not
    a pause lies between them.
    """
    class_count = len(transitions)
    classes = np.arange(class_count)
    # There is one state for each action, followed by one for the pause after each action.
    action_scores = logits[0, :-1].astype(float)
    pause_scores = np.full(class_count, logits[0, -1], float)
    backpointers = np.empty((len(logits), 2 * class_count), np.min_scalar_type(2 * class_count))
    for step in range(1, len(logits)):
        stop_scores = action_scores - switch_cost / 2
        previous_states = np.where(stop_scores > pause_scores, classes, class_count + classes)
        pause_scores = np.maximum(stop_scores, pause_scores)
        beam = np.argpartition(-pause_scores, min(_BEAM_WIDTH, class_count) - 1)[:_BEAM_WIDTH]
        candidates = pause_scores[beam, None] + transitions[beam] - switch_cost / 2
        best_indices = candidates.argmax(axis=0)
        start_scores = candidates[best_indices, classes]
        backpointers[step, :class_count] = np.where(
            start_scores > action_scores, previous_states[beam[best_indices]], classes
        )
        backpointers[step, class_count:] = previous_states
        action_scores = np.maximum(start_scores, action_scores) + logits[step, :-1]
        pause_scores += logits[step, -1]
    states = np.empty(len(logits), np.intp)
    states[-1] = np.concatenate([action_scores, pause_scores]).argmax()
    for step in range(len(logits) - 1, 0, -1):
        states[step - 1] = backpointers[step, states[step]]
    return states.clip(max=class_count)
