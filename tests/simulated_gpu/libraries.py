"""Build stand-ins for the NVIDIA libraries that a CUDA build of PyTorch links to."""

import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent
DRIVER = "libcuda.so.1"
_LINKERS = "torch_cuda torch_cpu c10_cuda torch_python torch_global_deps torch_nvshmem caffe2_nvrtc"
# PyTorch 2.4 looks these up by name, and does not link to them.
_LOOKED_UP = (
    *("cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuMemAddressFree", "cuGetErrorString"),
    *("cuMemGetAllocationGranularity", "cuMemExportToShareableHandle"),
    "cuMemImportFromShareableHandle",
)


def build(torch_folder, out):
    needed, symbols = _imports(torch_folder / "lib")
    unversioned = {name for name, version in symbols if not version}
    of_driver = {name for name in unversioned if re.match("cu(?!File)[A-Z]", name)}
    own = {(name, "") for name in (*of_driver, *_LOOKED_UP)}
    _compile(out, DRIVER, (SOURCES / "driver.c").read_text(), own)
    _compile(out, "libnvidia-ml.so.1", (SOURCES / "nvml.c").read_text(), set())
    for library in needed - {DRIVER}:
        version = "NVSHMEM" if "nvshmem" in library else library
        own, source = {symbol for symbol in symbols if symbol[1] == version}, ""
        if "cudart" in library:
            # Any library can supply a name that has no version.
            own |= {(name, version) for name in unversioned - of_driver}
            source = (SOURCES / "runtime.c").read_text()
        _compile(out, library, source, own, f"./{DRIVER}")


def _imports(folder):
    needed, symbols = set(), set()
    for path in filter(Path.exists, (folder / f"lib{name}.so" for name in _LINKERS.split())):
        headers = subprocess.check_output(["objdump", "-p", path], text=True)
        needed |= set(re.findall(r"NEEDED\s+(lib(?:cu|nc|nv)\S+)", headers))
        for line in subprocess.check_output(["nm", "-D", "-u", path], text=True).splitlines():
            name, _, version = line.split()[-1].partition("@")
            if re.match(r"(__)?(cu|nccl|nv|pnccl)|_Z.*nvshmem", name):
                symbols.add((name, version))
    return needed, symbols


def _compile(out, library, source, symbols, *links):
    written = set(re.findall(r"(\w+)\(", source))
    stubs = [f"int {name}() {{ return 0; }}" for name, _ in symbols if name not in written]
    version = next((version for _, version in symbols), "")
    (out / "versions.map").write_text(f"{version} {{ global: *; }};")
    flags = f"-shared -fPIC -w -Wl,-soname,{library} -Wl,--version-script=versions.map -xc - -xnone"
    text = "\n".join([source, "int not_empty;", *stubs])
    command = ["cc", *flags.split(), "-o", library, *links]
    subprocess.run(command, input=text, text=True, cwd=out, check=True)
