"""The logging configuration that commands install and restore."""

import logging

import pytest

from epic_common.runtime.cli import handle_user_errors


@pytest.mark.parametrize("propagate", [False, True])
def test_handle_user_errors_restores_log_propagation(monkeypatch, propagate):
    logger = logging.getLogger("epic")
    monkeypatch.setattr(logger, "propagate", propagate)
    with handle_user_errors():
        assert not logger.propagate
    assert logger.propagate == propagate
