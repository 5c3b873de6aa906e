"""The pytest plugin. pytest loads it in every project, so unasked it only declares its options."""

from __future__ import annotations

import os
import weakref
from collections.abc import Generator
from typing import Any

import pytest

from pmap_compat._tools.launch import baseline_flags, flags

_SWITCHES = {
    "compat": "run the tests with the legacy pmap restored",
    "aliases": "also restore renamed names, such as jax.tree_map",
    "oversubscribe": "let pmap map more rows than there are devices",
    "strict": "raise an error wherever the shim does what stock JAX would not",
}
_started: weakref.WeakSet[pytest.Config] = weakref.WeakSet()  # pytest 6 has no stash


class _FirstConftests:
    """pytest stops before any other hook if one of the first conftest files fails to import."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, None]:
        outcome = yield
        if outcome.excinfo and (hints := early_config.pluginmanager.get_plugin("pmap-hints")):
            hints.say_at_exit(outcome.excinfo[1])


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.register(_FirstConftests())
    add = parser.getgroup("pmap-compat").addoption
    for name, summary in _SWITCHES.items():
        add(f"--pmap-{name}", action="store_true", help=summary)
        parser.addini(f"pmap_{name}", summary, type="bool", default=False)
    add("--pmap-written-for", type=flags.jax_version, metavar="VERSION", help=flags.WRITTEN_FOR)
    parser.addini("pmap_written_for", flags.WRITTEN_FOR)
    add("--pmap-stock", action="store_true", help="leave the shim out, whatever the ini file says")
    add("--pmap-cpu-devices", type=flags.device_count, metavar="N", help="run on N CPU devices")
    parser.addini("pmap_cpu_devices", "run on this many CPU devices")
    add(
        "--pmap-report",
        nargs="?",
        const="-",
        metavar="FILE",
        help="end with a table of what the shim did that stock JAX would not (.json gives JSON)",
    )
    add("--pmap-record", metavar="DIR", help="store the pmap calls of each test in DIR")
    add("--pmap-compare", metavar="DIR", help="fail each test whose pmap calls differ from DIR's")
    for name, settings in (baseline_flags.RECORDING | baseline_flags.COMPARING).items():
        add(f"--pmap-{name}", **settings)


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    # `pytest_configure` would be too late: the first conftest files come before it.
    _start(early_config, early_config.known_args_namespace, args)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option, [])  # for a plugin that a conftest's `pytest_plugins` loaded


def _start(config: pytest.Config, given: Any, words: list[str]) -> None:
    if config in _started:
        return
    _started.add(config)
    try:
        switches = {name for name in _SWITCHES if config.getini(f"pmap_{name}")}
    except (ValueError, TypeError) as error:
        raise pytest.UsageError(f"the pmap_* ini switches take true or false: {error}") from None
    if given.pmap_stock:
        switches.clear()
    switches |= {name for name in _SWITCHES if getattr(given, f"pmap_{name}")}
    values = given.pmap_cpu_devices, given.pmap_report, given.pmap_record, given.pmap_compare
    is_configured = config.getini("pmap_cpu_devices") or config.getini("pmap_written_for")
    is_asked = switches or given.pmap_written_for or any(v is not None for v in values)
    if is_asked or is_configured or "PMAP_COMPAT_LAUNCH" in os.environ:
        from pmap_compat._tools.pytest_plugin.session import start

        start(config, given, switches, words)
