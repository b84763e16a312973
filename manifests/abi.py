"""Version numbers of everything that crosses a process or a release, and the limits on its size."""

PROTOCOL = "autotune-pgo"
VERSION = 1  # the layout of a generation and of its manifest
RUNNER_ABI = 1  # how runner.py is started, and the result file that it writes
PROXY_ABI = 1  # the request that the proxy stages
KERNEL_ABI = 1  # the layout of kernel.bin

MANIFEST_FILE = "manifest.json"
RUNNER_FILE = "runner.py"
KERNEL_FILE = "kernel.bin"

MIB = 1 << 20
MAX_MANIFEST_BYTES = 1 * MIB
MAX_RESULT_BYTES = 16 * MIB
MAX_KERNEL_BYTES = 128 * MIB
MAX_TOPN = 1024
