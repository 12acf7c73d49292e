"""A stand-in for CuPy, with which gpu.py runs kernels.cu on the host, compiled by g++ against host.h."""

import ctypes
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

LAUNCHERS = """
LAUNCHER(load, (i64 *)words[1], words[2])
LAUNCHER(fill, (i64 *)words[1])
LAUNCHER(summarise, (i64 *)words[1])
LAUNCHER(place, (i64 *)words[1], words[2], words[3], (i64 *)words[4])
"""


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)

    def set(self, values):
        assert (self.dtype, self.shape, self.flags.c_contiguous) == (values.dtype, values.shape, True)
        self[...] = values


def cupy_on_host(folder):
    def on_device(make):
        return lambda *arguments: make(*arguments).view(DeviceArray)

    return SimpleNamespace(
        zeros=on_device(np.zeros),
        empty=on_device(np.empty),
        asarray=on_device(np.array),
        RawModule=partial(_module, folder),
    )


def _module(folder, code):
    # A checked longjmp refuses to move between stacks.
    options = ["-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-include", Path(__file__).with_suffix(".h")]
    command = ["g++", *options, "-o", folder / "kernels.so", "-x", "c++", "-"]
    subprocess.run(command, input=code + LAUNCHERS, text=True, check=True)
    library = ctypes.CDLL(str(folder / "kernels.so"))
    return SimpleNamespace(get_function=lambda name: partial(_launch, library[f"launch_{name}"]))


def _launch(launcher, grid, block, arguments):
    words = np.array([each if isinstance(each, int) else each.ctypes.data for each in arguments], np.int64)
    launcher.restype = ctypes.c_bool
    assert launcher(*(*grid, 1)[:2], *block, ctypes.c_void_p(words.ctypes.data)), "threads wait for different things"
