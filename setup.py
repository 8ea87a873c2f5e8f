"""`python setup.py build_ext --inplace` puts the extension modules beside the sources.

There is one build: CMakeLists.txt, as pyproject.toml describes it. pip runs it, both here and in `pip install`.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

TOOLS = ["scikit_build_core", "pybind11", *["ziglang"] * (sys.platform == "win32")]


class BuildWithCMake(build_ext):
    def run(self) -> None:
        root = Path(__file__).resolve().parent
        package = Path(root if self.inplace else self.build_lib, "fapr_fast")
        package.mkdir(parents=True, exist_ok=True)
        # With the build tools at hand, nothing is downloaded.
        has_tools = all(map(importlib.util.find_spec, TOOLS))
        with tempfile.TemporaryDirectory() as site:
            options = ["--no-deps", "--target", site, *["--no-build-isolation"] * has_tools]
            command = [sys.executable, "-m", "pip", "install", *options, root]
            if subprocess.call(command, env=os.environ | {"FAPR_REQUIRE_BUILD": "1"}):
                sys.exit("the build failed: its output is above")
            for module in Path(site).glob(f"fapr_fast/*{sysconfig.get_config_var('EXT_SUFFIX')}"):
                (package / module.name).unlink(missing_ok=True)  # overwriting it would crash a process that uses it
                print("built", shutil.copy(module, package))


setup(
    packages=[*find_namespace_packages(include=["fapr_fast*"], exclude=["*__pycache__"]), "fapr_kernels"],
    package_dir={"fapr_kernels": "kernels/fapr_kernels"},
    package_data={"": ["*"]},
    ext_modules=[Extension("fapr_fast._masks_cpu", [])],  # stands for all of CMake's modules
    cmdclass={"build_ext": BuildWithCMake},
)
