"""Put what was asked for into force, for this pytest process and those that it starts."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from typing import Any

import pytest

from pmap_compat._tools.baseline.model import BaselineError
from pmap_compat._tools.launch import options
from pmap_compat._tools.launch.activate import activate
from pmap_compat._tools.launch.settings import Settings, cpu_environment, exported
from pmap_compat._tools.pytest_plugin.report import ReportPlugin, report_destination


def start(config: pytest.Config, given: Any, switches: set[str], words: list[str]) -> None:
    has_baseline = given.pmap_record is not None or given.pmap_compare is not None
    needs_shim = bool(switches) or given.pmap_report is not None
    if given.pmap_stock and needs_shim:
        raise pytest.UsageError("--pmap-stock leaves out the shim, which another option needs")
    if given.pmap_record is not None and given.pmap_compare is not None:
        raise pytest.UsageError("give either --pmap-record or --pmap-compare, not both")

    undo = contextlib.ExitStack()
    config.add_cleanup(undo.close)
    if devices := given.pmap_cpu_devices or _configured_devices(config):
        undo.enter_context(exported(cpu_environment(devices, os.environ)))
        if "jax" in sys.modules:  # an earlier plugin imported it, and it has read JAX_PLATFORMS
            sys.modules["jax"].config.update("jax_platforms", "cpu")
    if not needs_shim and not has_baseline:
        return

    settings = Settings(
        not given.pmap_stock,
        aliases="aliases" in switches,
        oversubscribe="oversubscribe" in switches,
        strict="strict" in switches,
    )
    if given.pmap_report is not None:
        report = ReportPlugin(report_destination(config, given, words), settings, undo)
        config.pluginmanager.register(report)
        settings = settings._replace(report_spool=str(report.spool.folder))
    activate(settings, undo)
    undo.enter_context(exported(settings.environment(os.environ)))
    if has_baseline:
        from pmap_compat._tools.baseline.tap import tapped
        from pmap_compat._tools.pytest_plugin.baselines import BaselinePlugin

        try:
            config.pluginmanager.register(BaselinePlugin(config, given, settings))
        except BaselineError as error:
            raise pytest.UsageError(str(error)) from None
        undo.enter_context(tapped())


def _configured_devices(config: pytest.Config) -> int | None:
    word = config.getini("pmap_cpu_devices")
    try:
        return options.device_count(str(word)) if word else None
    except argparse.ArgumentTypeError as error:
        raise pytest.UsageError(f"ini option pmap_cpu_devices: {error}") from None
