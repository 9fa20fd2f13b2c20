"""What the tests of vLLM's layers share."""

import logging
import os
from unittest import mock

import pytest
from vllm_engine import be_rank, make_config

from harness import F32


@pytest.fixture(scope="module", autouse=True)
def _plug_in():
    from vllm.plugins import load_general_plugins

    be_rank(0, 1)
    with mock.patch.dict(os.environ, PLAIT_VLLM="1"):
        load_general_plugins()


@pytest.fixture
def logged(caplog, monkeypatch):
    from vllm import logger

    from plait.integrations.vllm._served import announcer

    logger.configure_logging(make_config(F32).logging_config)
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    announcer.announced.clear()
    logger._print_warning_once.cache_clear()
    return caplog
