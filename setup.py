"""Builds the CPU kernels, if there is a C++20 compiler. All else is in setup.cfg."""

import importlib.util
import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("jaxdiff/ops/cpu")
FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"]
# Without this a failed build only leaves the kernels out.
IS_STRICT = bool(os.environ.get("JAXDIFF_STRICT_BUILD"))
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

jaxlib = importlib.util.find_spec("jaxlib")
headers = [f"-isystem{Path(jaxlib.origin).parent / 'include'}"] if jaxlib else []
kernels = Extension(
    "_jaxdiff_kernels",
    sources=sorted(map(str, SOURCES.glob("*.cc"))),
    depends=sorted(map(str, [*SOURCES.glob("*.h"), *SOURCES.glob("*.inc")])),
    extra_compile_args=[*FLAGS, *headers, *["-Wall", "-Wextra", "-Werror"] * IS_STRICT],
    extra_link_args=["-pthread"],
    language="c++",
    optional=not IS_STRICT,
    py_limited_api=not IS_FREE_THREADED,  # It is loaded by ctypes, and uses nothing of Python's.
)
wheel = {} if IS_FREE_THREADED else {"py_limited_api": "cp311"}
setup(ext_modules=[kernels], options={"bdist_wheel": wheel})
