"""Imported by Python as it starts, in each process below `pmap-compat run`.

Any interpreter may find this file, an old one too, so it keeps to the plainest syntax.
"""

import os
import sys


def _import_package(location):  # type: (str) -> bool
    import importlib.util

    if "pmap_compat" in sys.modules:
        return True
    if os.environ.get("PMAP_COMPAT_PREFIX") != sys.prefix:  # another environment: its own, or none
        return importlib.util.find_spec("pmap_compat") is not None
    # The launcher's copy, which it may have found only through its working directory.
    path = os.path.join(location, "__init__.py")
    spec = importlib.util.spec_from_file_location("pmap_compat", path)
    assert spec is not None and spec.loader is not None
    sys.modules["pmap_compat"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pmap_compat"])
    return True


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    supported = sys.version_info >= (3, 10)
    if supported and _import_package(os.path.dirname(os.path.dirname(os.path.dirname(here)))):
        from pmap_compat._tools.launch.activate import activate_from_environment

        activate_from_environment()


try:
    _start()
finally:
    # Make way for the module that this one hides. If there is none, `site` ignores the error.
    _this_module = sys.modules.pop("sitecustomize")  # Python 2 empties a module that it drops
    __import__("sitecustomize")
