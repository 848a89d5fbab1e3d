"""Does what `docker run` would with the options that the manual uses, by means of bubblewrap.

The image is the host's system folders, so Spillway is there only if it is mounted. `--gpus` brings
in the simulator, as Docker would bring in NVIDIA's driver.
"""

import argparse
import os

parser = argparse.ArgumentParser(prog="docker", allow_abbrev=False)
parser.add_argument("verb", choices=["run"])
parser.add_argument("--gpus", choices=["all"])
parser.add_argument("-v", action="append", default=[], dest="volumes")
parser.add_argument("-e", action="append", default=[], dest="variables")
parser.add_argument("-w", default="/", dest="folder")
parser.add_argument("image")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()

words = ["bwrap", "--die-with-parent", "--unshare-pid", "--unshare-net", "--clearenv"]
words += ["--proc", "/proc", "--dev", "/dev", "--chdir", options.folder]
for folder in "/usr", "/bin", "/lib", "/lib64", "/etc", "/sys":
    words += ["--ro-bind-try", folder, folder]
if options.gpus:
    words += ["--ro-bind", os.environ["LD_LIBRARY_PATH"], "/driver"]
    options.variables += ["LD_LIBRARY_PATH=/driver", f"SIMCUDA_MIB={os.environ['SIMCUDA_MIB']}"]
for volume in options.volumes:
    source, target, *flags = volume.split(":")
    words += ["--ro-bind" if "ro" in flags else "--bind", source, target]
for variable in options.variables:
    words += ["--setenv", *variable.split("=", 1)]
os.execvp("bwrap", [*words, *options.command])
