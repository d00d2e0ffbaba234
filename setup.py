"""Ships the C++ sources inside the package, and prebuilds them where torch can be imported.

torch is deliberately not a build requirement: pip would download one that may differ from the user's.
"""

import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from torch_ext._backend.build.sources import Sources  # noqa: E402

SOURCES = Sources(ROOT / "csrc")


class ShipSources(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "torch_ext")
        shutil.rmtree(package, ignore_errors=True)  # What an earlier build left here would be shipped too.
        super().run()
        SOURCES.write(package / "csrc")


class Prebuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        from torch_ext._backend.build.compiler import module_filename

        return str(Path(*fullname.split(".")).with_name(module_filename(SOURCES)))

    def build_extension(self, ext: Extension) -> None:
        from torch_ext._backend.build.compiler import BuildError, build_module

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            try:
                build_module(SOURCES, target, objects=Path(scratch), scratch=Path(scratch))
            except BuildError as error:
                raise CompileError(error) from None


setup(
    ext_modules=[Extension("torch_ext._C", sources=[])] if importlib.util.find_spec("torch") else [],
    cmdclass={"build_py": ShipSources, "build_ext": Prebuild},
)
