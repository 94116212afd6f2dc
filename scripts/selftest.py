"""Builds this checkout and runs `rollout-engine selftest`, all within the test's time limit.

    python3 scripts/selftest.py --out report.json [the command's other flags]

It needs no network and installs nothing: the package is built under build/selftest.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent

# The package's other dependencies come with transformers, or the self-test does without them.
_TO_BUILD = ("setuptools", "pybind11")
_TO_RUN = ("torch", "transformers", "numpy", "safetensors", "tqdm", "packaging")
_BUILD = """
import runpy
from pybind11.setup_helpers import ParallelCompile
ParallelCompile().install()
runpy.run_path("setup.py", run_name="__main__")
"""
_IMPORTS = "import torch, transformers.models.qwen3.modeling_qwen3"


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", default="-", help="for the report (default: standard output)")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    parser.add_argument("--build-folder", type=Path, default=CHECKOUT / "build" / "selftest")
    args, flags = parser.parse_known_args()
    if missing := missing_requirements(args.device):
        sys.exit(f"selftest: {sys.executable} lacks {'; '.join(missing)}")
    out = args.out if args.out == "-" else os.path.abspath(args.out)
    flags += ["--device", args.device, "--out", out]
    check_flags(flags)

    folder = args.build_folder.resolve() / _digest_of_sources()
    shutil.rmtree(folder / "rollout_engine", ignore_errors=True)
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(CHECKOUT / "rollout_engine", folder / "rollout_engine", ignore=unbuilt)
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *map(os.path.abspath, inherited)])
    # Packages that came without bytecode would otherwise be compiled by every process, or changed.
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder.parent / "bytecode")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.chdir(folder)  # `python -m` looks here first

    build(folder, args.device)
    seconds = time.monotonic() - start
    print(f"built in {seconds:.0f} s", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "rollout_engine.cli", "selftest", *flags]
    os.execv(sys.executable, [*command, "--build-seconds", f"{seconds:.1f}"])


def missing_requirements(device: str) -> list[str]:
    if sys.version_info < (3, 10):  # noqa: UP036
        return ["Python 3.10 or later"]
    missing = [f"the package {name}" for name in (*_TO_BUILD, *_TO_RUN) if not find_spec(name)]
    if device != "cpu":
        missing += ["the package triton"] * (not find_spec("triton"))
        has_bindings = find_spec("cuda") and find_spec("cuda.bindings")
        missing += ["the package cuda-bindings"] * (not has_bindings)
    for variable in ("CC", "CXX"):
        compiler = shlex.split(os.environ.get(variable) or sysconfig.get_config_var(variable))[0]
        if not shutil.which(compiler):
            missing.append(f"the compiler {compiler} (or set {variable})")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's header files")
    return missing


def check_flags(flags: list[str]) -> None:
    """Before the build, which these modules do not need."""
    sys.path.insert(0, str(CHECKOUT))
    sys.dont_write_bytecode = True
    from rollout_engine.cli.arguments import build_parser
    from rollout_engine.cli.destination import Destination
    from rollout_engine.cli.errors import InputError

    try:
        Destination(build_parser().parse_args(["selftest", *flags]).out)
    except InputError as error:
        sys.exit(f"selftest: {error}")


def build(folder: Path, device: str) -> None:
    """Meanwhile the libraries are imported, which leaves their bytecode and finds a missing GPU."""
    library = folder / "lib" / "rollout_engine"
    has_gpu = "; torch.cuda.is_available() or exit('torch sees no GPU')" * (device != "cpu")
    imports = subprocess.Popen([sys.executable, "-c", f"import torch{has_gpu}; {_IMPORTS}"])
    compiling = None
    if not (folder / "built").exists():
        # Without pyproject.toml, whose fields an older setuptools would refuse.
        shutil.copytree(CHECKOUT / "csrc", folder / "csrc", dirs_exist_ok=True)
        shutil.copy(CHECKOUT / "setup.py", folder)
        arguments = ["-q", "build_ext", "--force", "--build-lib", str(library.parent)]
        compiling = subprocess.Popen([sys.executable, "-c", _BUILD, *arguments], stdout=sys.stderr)
    if imports.wait():
        if compiling:
            compiling.kill()
        sys.exit("selftest: cannot run, for the reason above")
    if compiling and compiling.wait():
        sys.exit("selftest: the build failed, for the reason above")
    (folder / "built").touch()
    shutil.copytree(library, folder / "rollout_engine", dirs_exist_ok=True)


def _digest_of_sources() -> str:
    """A build serves again while these are the same."""
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted([CHECKOUT / "setup.py", *(CHECKOUT / "csrc").rglob("*")]):
        if path.is_file():
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    main()
