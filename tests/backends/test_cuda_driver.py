"""What a launch hands to the CUDA driver, with a small C library in the driver's place."""

import ctypes
import struct
import subprocess

import pytest
import torch

from snncore import _torch
from snncore.backends import cuda_driver

DRIVER = """
#include <stddef.h>
#include <string.h>
enum { PARAMETERS = 9 };
unsigned long long seen[PARAMETERS + 1];
int cuDeviceGet() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuModuleLoadData() { return 0; }
int cuModuleGetFunction(void** function) { *function = (void*)0x7f0000000001; return 0; }
int cuLaunchKernelEx(void* config, void* function, void** parameters, void* extra) {
    for (int i = 0; i < PARAMETERS; ++i) memcpy(seen + i, parameters[i], 8);
    seen[PARAMETERS] = (unsigned long long)function;
    return 0;
}
#ifdef CAN_COUNT
int cuFuncGetParamInfo(void* function, size_t index) { return index >= PARAMETERS; }
#endif
"""


@pytest.mark.parametrize(("option", "count"), [("-DCAN_COUNT", 9), ("-DOLDER", 512)])
def test_every_parameter_of_the_kernel_gets_a_value(tmp_path, monkeypatch, option, count):
    path = tmp_path / "driver.so"
    command = ["c++", "-x", "c", "-", "-shared", "-fPIC", option, "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    driver = ctypes.CDLL(path)
    monkeypatch.setattr(cuda_driver, "_driver", lambda: driver)
    monkeypatch.setattr(cuda_driver, "_context", lambda index: None)
    monkeypatch.setattr(cuda_driver, "_functions", {})
    monkeypatch.setattr(_torch, "current_cuda_stream", lambda index: 0)
    kernel, x = cuda_driver.load(b"code", "name", 0, 0), torch.ones(1)
    cuda_driver.KernelLaunch(torch.device("cuda", 0), kernel, 1, 32, [False, True], (7,))(x, 0.5)
    seen = struct.unpack("Qd8Q", (ctypes.c_uint64 * 10).in_dll(driver, "seen"))
    assert kernel.parameters == count
    assert seen == (x.data_ptr(), 0.5, 7, *[0] * 6, 0x7F0000000001)
