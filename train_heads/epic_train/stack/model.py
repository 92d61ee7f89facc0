"""A fitted stack. Its classifiers are linear, so the combiner's weights are folded into them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from epic_common.config import Head, Task
from epic_common.errors import EpicError
from epic_common.models.weights import StateDict
from epic_common.stores.runs import RunRecord
from epic_train.stack.probes import normalize_features

_MIN_LOG_PROBABILITY = float(np.log(1e-300))


@dataclass(frozen=True)
class Stack:
    """The weights of a stack, and the scoring of features with them."""

    tensors: StateDict
    """The weights, keyed by the names in docs/formats.md."""

    def compute_logits(self, task: Task, features: Mapping[str, Tensor]) -> Tensor:
        """Return the logits (N, classes) of `task` for each branch's `features` (N, width).

        They do not include the pair logits.
        """
        logits = self.tensors[f"biases.{task}"].double()
        for branch_name, rows in features.items():
            mean, std, weights, name_weights = (
                self.tensors.get(f"branches.{branch_name}.{key}")
                for key in ("mean", "std", task, f"{task}_names")
            )
            if mean is None or std is None or weights is None or len(mean) != rows.shape[1]:
                raise EpicError(
                    f"Branch {branch_name!r} has feature_dim={rows.shape[1]}, "
                    "but the model expects "
                    f"{'no such branch' if mean is None else len(mean)}. "
                    f"Check train.branches.{branch_name}.backbone."
                )
            logits = logits + normalize_features(rows, mean, std) @ weights
            if name_weights is not None:
                logits = logits + functional.normalize(rows, dim=1) @ name_weights
        return logits

    def predict_log_proba(
        self,
        features: Mapping[str, NDArray[Any]],
        record: RunRecord,
        extra_logits: Mapping[Task, Tensor] = {},
    ) -> dict[Head, NDArray[np.float32]]:
        """Return each head's log-probabilities (N, classes) for each branch's `features`.

        The verb and noun scores are the marginals of the action scores. `extra_logits` come from
        another classifier, and are added to half of the stack's logits for the same task.
        """
        run = record.run
        rows = {name: torch.from_numpy(array) for name, array in features.items()}
        logits = {task: self.compute_logits(task, rows) for task in run.tasks}
        logits |= {
            task: logits[task] / 2 + added_logits for task, added_logits in extra_logits.items()
        }
        scores: dict[Head, Tensor] = {task: logits[task].log_softmax(dim=1) for task in logits}
        if (pairs := self.tensors.get("pairs")) is not None:
            verb_scores = scores["verb"]
            noun_scores = scores["noun"]
            weights = pairs.double().exp()
            scores["verb"] = verb_scores + (noun_scores.exp() @ weights.T).log()
            scores["noun"] = noun_scores + (verb_scores.exp() @ weights).log()
            if "action" in run.heads:
                verbs, nouns = torch.from_numpy(record.action_classes).T
                scores["action"] = verb_scores.float()[:, verbs].add_(noun_scores.float()[:, nouns])
                scores["action"] += pairs[verbs, nouns]
        return {
            head: scores[head].log_softmax(dim=1).clamp_(min=_MIN_LOG_PROBABILITY).float().numpy()
            for head in run.heads
        }
