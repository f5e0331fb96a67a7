"""Make a virtual environment that sees the frameworks of another one, and adds this package.

pip changes nothing outside the new environment, so GPU builds of the frameworks stay as they are.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BACKENDS = ("jax", "tensorflow", "torch")
DESCRIBE = f"""
import importlib.util, json, site, sys
folders = [path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())]
print(json.dumps([folders, [name for name in {BACKENDS} if importlib.util.find_spec(name)]]))
"""


def describe(python):
    """An interpreter's folders of packages, and the backends in them."""
    return json.loads(subprocess.check_output([python, "-c", DESCRIBE]))


def create(folder, pythons):
    """Build on the first interpreter that has a backend. Returns the new interpreter and its backends."""
    base = next((python for python in pythons if shutil.which(python) and describe(python)[1]), pythons[0])
    borrowed, backends = describe(base)
    if any(Path(path).resolve().is_relative_to(folder.resolve()) for path in borrowed):
        sys.exit(f"{folder} is made anew for each run. Activate the environment that you train in instead.")
    print(f"Making {folder} on top of {base}, which has {', '.join(backends) or 'no backend'}.", flush=True)
    subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
    python = folder / "bin" / "python"
    lines = [f"import site; site.addsitedir({path!r})\n" for path in borrowed]
    Path(describe(python)[0][0], "borrowed.pth").write_text("".join(lines))
    return python, backends


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to make it; whatever is there is deleted")
    parser.add_argument("fallback", help="the interpreter to build on if this one has no backend")
    arguments = parser.parse_args()
    python, backends = create(arguments.folder, [sys.executable, arguments.fallback])
    wanted = [] if backends else ["jax[cuda12]" if shutil.which("nvidia-smi") else "jax"]
    print(f"Installing {' and '.join(['keras-bigdata', *wanted])} there.", flush=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "-e", ROOT, *wanted], check=True)


if __name__ == "__main__":
    main()
