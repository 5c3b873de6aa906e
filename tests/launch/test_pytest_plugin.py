import json

import pytest

from tests.launch.commands import needs_new_jax, run_pytest, write

EVENTS = """\
    import pytest
    from pmap_compat._events import emit

    @pytest.mark.parametrize("repeat", range(4))
    def test_event(repeat):
        emit("reshard", "args[0]", 10)
"""


def test_unasked_the_plugin_changes_nothing(tmp_path):
    write(
        tmp_path / "test_quiet.py",
        """
        import os, sys
        def test_quiet():
            assert not {"jax", "numpy", "pmap_compat._patch"} & set(sys.modules)
            assert not [name for name in os.environ if name.startswith("PMAP_COMPAT")]
            assert not [hook for hook in sys.meta_path if "pmap_compat" in repr(hook)]
        """,
    )
    result = run_pytest(tmp_path)
    assert result.returncode == 0, result.stdout
    assert "pmap-compat report" not in result.stdout


@needs_new_jax
@pytest.mark.parametrize(
    ("ini", "words"),
    [
        ("", "--pmap-compat --pmap-cpu-devices 3 --pmap-aliases --pmap-oversubscribe"),
        ("pmap_written_for = 0.4.38\npmap_oversubscribe = true\npmap_cpu_devices = 3", "-n1"),
    ],
    ids=["options", "ini-xdist"],
)
def test_the_shim_is_in_force_before_the_first_conftest(ini, words, tmp_path):
    write(tmp_path / "pytest.ini", f"[pytest]\nfilterwarnings = error\n{ini}")
    write(tmp_path / "conftest.py", "from jax import device_put_replicated, tree_map")
    write(
        tmp_path / "test_legacy.py",
        """
        import jax, numpy as np
        def test_legacy():
            assert jax.device_count() == 3
            assert jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(5))[0] == 5
        """,
    )
    result = run_pytest(tmp_path, *words.split())
    assert result.returncode == 0, result.stdout + result.stderr


@needs_new_jax
@pytest.mark.parametrize(
    "table",
    [
        "[tool.pytest.ini_options]\npmap_virtual_devices = 8\npmap_rows_at_once = 2",
        "[tool.pmap-compat]\nvirtual-devices = 8\nrows-at-once = 2\n"
        + ("[tool.pytest]" if pytest.version_tuple >= (9,) else "[tool.pytest.ini_options]")
        + "\npmap_compat = true",
    ],
    ids=["pytest", "pmap-compat"],
)
def test_counts_are_numbers_in_pyproject_toml(table, tmp_path):
    write(tmp_path / "pyproject.toml", f"{table}\npmap_cpu_devices = 3")
    write(
        tmp_path / "test_counts.py",
        """
        import jax
        from pmap_compat._map.options import defaults
        def test_counts():
            assert (jax.device_count(), defaults.rows_at_once) == (8, 2)
            assert "Virtual" in repr(jax.devices()[3]) and "Virtual" not in repr(jax.devices()[2])
        """,
    )
    result = run_pytest(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_report_counts_each_event_once_across_xdist_workers(tmp_path):
    write(tmp_path / "test_events.py", EVENTS)
    result = run_pytest(tmp_path, "-n2", "--pmap-report", "found.json")
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = json.loads((tmp_path / "found.json").read_text())["events"]
    assert (row["file"], row["line"], row["count"], row["bytes"]) == ("test_events.py", 6, 4, 40)


def test_a_test_path_after_the_report_option_stays_a_test_path(tmp_path):
    chosen = write(tmp_path / "test_events.py", EVENTS)
    write(tmp_path / "test_other.py", "def test_other(): assert False")
    source = chosen.read_text()
    result = run_pytest(tmp_path, "--pmap-report", "test_events.py")
    assert "4 passed" in result.stdout and result.returncode == 0
    assert "test_events.py:6" in result.stdout
    assert chosen.read_text() == source


def test_strict_fails_the_tests_that_rely_on_the_shim_unless_stock_is_asked_for(tmp_path):
    write(tmp_path / "test_events.py", EVENTS)
    write(tmp_path / "pytest.ini", "[pytest]\npmap_compat = true\npmap_strict = true")
    result = run_pytest(tmp_path)
    assert "4 failed" in result.stdout and "LegacyBehaviorError" in result.stdout
    assert run_pytest(tmp_path, "--pmap-stock").returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--pmap-record=a --pmap-compare=a", "not both"),
        ("--pmap-compare=absent", "no test baseline"),
        ("-o pmap_cpu_devices=many", "ini option pmap_cpu_devices"),
    ],
)
def test_a_wrong_call_is_a_usage_error(words, message, tmp_path):
    result = run_pytest(tmp_path, *words.split())
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr


@needs_new_jax
@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("conftest.py", "from jax import tree_map"),
        ("test_import.py", "from jax import tree_map"),
        ("test_call.py", "import jax\ndef test_old(): jax.tree_map"),
    ],
)
def test_a_session_that_dies_on_a_removed_name_names_the_option(file, source, tmp_path):
    write(tmp_path / file, source)
    result = run_pytest(tmp_path, "--pmap-compat")
    assert result.returncode and "--pmap-written-for 0.4.38" in result.stdout + result.stderr
