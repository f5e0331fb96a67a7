"""Ctrl-C wherever Python can deliver it, and a fork in mid-loop."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.loading.samples import write_gzip

PRELUDE = """
import faulthandler, os, sys
import keras_bigdata as kbd
from tests.loading.samples import flat, ids
faulthandler.dump_traceback_later(60, exit=True)
x, y = (kbd.open_array(sys.argv[1], key) for key in "xy")
loader = kbd.Loader(x, y, batch_size=40, memory=8000, transform=lambda x, y: (x, y))
"""

INTERRUPTED = """
def strike(frame, event, argument):
    global left
    if event in ("call", "c_return") and "threading" in frame.f_code.co_filename + frame.f_back.f_code.co_filename:
        left -= 1
        if left == 0:
            raise KeyboardInterrupt

struck = 0
for turn in range(1, 120):
    loop, left = iter(loader), turn
    try:
        sys.setprofile(strike)
        next(loop)
    except (KeyboardInterrupt, RuntimeError):  # Thread.start can turn the one into the other.
        struck += 1
    sys.setprofile(None)
    assert sorted(flat(loader)) == list(range(200))
os._exit(struck < 20)
"""

FORKED = """
expected = [loader.indices(i).tolist() for i in range(5)]
loop = iter(loader)
first = ids([next(loop)])
child = os.fork()
same = first + ids(loop) == expected
os._exit(not same or bool(child and os.waitpid(child, 0)[1]))
"""


def run(script, folder):
    path = write_gzip(folder / "a.h5", 200, 16, 2)
    command = [sys.executable, "-c", PRELUDE + script, str(path)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


def test_after_ctrl_c_inside_any_lock_the_loader_goes_on(tmp_path):
    run(INTERRUPTED, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_finishes_the_loop_that_its_parent_began(tmp_path):
    run(FORKED, tmp_path)
