"""Import GDCM safely. This must precede nibabel, MONAI and pydicom, which all import it.

GDCM tries to import the Python 2 modules `dl` and `DLFCN`. A directory or file of that name in the
working directory would be imported instead, and make the import of GDCM fail.
"""

import sys
from importlib import import_module

PYTHON_2_MODULES = ("dl", "DLFCN")


def _import_gdcm() -> None:
    user_modules = {name: sys.modules[name] for name in PYTHON_2_MODULES if name in sys.modules}
    sys.modules.update(dict.fromkeys(PYTHON_2_MODULES))  # type: ignore[arg-type]  # None: absent.
    try:
        import_module("gdcm")
    finally:
        for name in PYTHON_2_MODULES:
            del sys.modules[name]
        sys.modules.update(user_modules)


def _unload_partial_pydicom() -> None:
    """Unload the submodules left by a failed pydicom import, which nibabel and MONAI ignore."""
    if "pydicom" not in sys.modules:
        for name in list(sys.modules):
            if name.startswith("pydicom."):
                del sys.modules[name]


_import_gdcm()
_unload_partial_pydicom()
