"""Changes what is in `out` in every way, and checks that each change seems to have been made."""

import atexit
import glob
import gzip
import io
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import urllib.request
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch

from stormlog import StormlogError

out = Path("out")
atexit.register(print, "atexit ran")
model = torch.nn.Linear(512, 512)

(out / "replaced").write_text("new")
with open(out / "appended", "a") as file:
    file.write(" and new")
with open(out / "patched", "r+") as file:
    file.write("R")
os.truncate(out / "truncated", 2)
os.close(os.open(out / "emptied", os.O_WRONLY | os.O_TRUNC))
logging.FileHandler(out / "log").emit(logging.makeLogRecord({"msg": "!"}))
(out / "link").write_text("through the link")
thread = threading.Thread(target=(out / "threaded").write_text, args=["new"])
thread.start()
thread.join()
if not os.fork():
    (out / "forked").write_text("new")
    os._exit(0)
os.wait()
(out / "removed").unlink()
os.replace(out / "moved", out / "displaced")
shutil.rmtree(out / "rotated")
(out / "rotated").mkdir()
shutil.move(out / "folder", out / "renamed")
os.symlink((out / "renamed").absolute(), out / "latest")
(out / "latest/inner/file").write_text("new")
os.symlink((out / "kept").absolute(), out / "shortcut")
(out / "shortcut/inner/file").write_text("new")
with tempfile.NamedTemporaryFile("w", dir=out, delete=False) as file:
    file.write("new")
os.replace(file.name, out / "atomic")
os.chmod(out / "atomic", 0o400)

texts = {
    str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if p.suffix == "" and p.is_file()
}
assert texts == {
    **dict.fromkeys(("replaced", "threaded", "forked", "atomic"), "new"),
    **dict.fromkeys(("renamed/inner/file", "kept/inner/file"), "new"),
    **dict.fromkeys(("link", "linked"), "through the link"),
    "appended": "real and new",
    "patched": "Real",
    "truncated": "re",
    "emptied": "",
    "log": "real!\n",
    "displaced": "real",
    "shell": "real",
}, texts
assert not os.listdir(out / "rotated")
with pytest.raises(FileNotFoundError, match="'out/removed'"):
    open(out / "removed")  # noqa: SIM115
with pytest.raises(FileExistsError):
    out.mkdir()
with pytest.raises(PermissionError):
    io.FileIO(out / "shell", "w")

torch.save({"model": model.state_dict(), "step": torch.tensor(7)}, out / "best.pt")
loaded = torch.load(out / "best.pt", weights_only=True)
model.load_state_dict(loaded["model"])
assert loaded["step"] == 7
assert torch.load("lengths.pt", map_location="cpu").tolist() == [3, 5]
safetensors.torch.save_file(model.state_dict(), out / "model.safetensors")
assert safetensors.torch.load_file(out / "model.safetensors")["weight"].shape == (512, 512)
assert safetensors.torch.load_file(out / "model.safetensors", "cuda")["weight"].is_cuda
torch.jit.script(model.share_memory()).save(out / "best.pt")
numpy.save(out / "array.npy", numpy.arange(3))
assert numpy.load(out / "array.npy", mmap_mode="r+").sum() == 3
with gzip.open(out / "text.gz", "wt") as file, tarfile.open(out / "all.tar", "w") as archive:
    file.write("new")
    archive.add(out / "kept")
with sqlite3.connect(out / "runs.db") as database:
    database.execute("insert into runs values (2)")
    assert database.execute("select sum(id) from runs").fetchone() == (3,)

os.makedirs("logs/version_0")
os.chdir("logs/version_0")
Path("metrics.csv").write_text("new")
assert os.getcwd() == os.path.join(os.path.dirname(os.path.realpath(sys.argv[1])), "logs/version_0")
os.chdir("../..")
assert glob.glob("logs/*/*.csv") == ["logs/version_0/metrics.csv"]

os.system("echo new > out/shell")
subprocess.run(["rm", "-r", "out"], check=True)
subprocess.run(["sh", "-c", ": > out/shell; rm -r out"], capture_output=True, check=False)
with pytest.raises(StormlogError, match="sends nothing"):
    urllib.request.urlopen(sys.argv[2], data=b"fake")
