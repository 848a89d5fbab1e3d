"""A reader of the manual, who types its commands into one shell.

The shell has its own processes, network and host name. So `spillway top` sees no other test's jobs,
every port is free, and nothing outlives it.
"""

import contextlib
import getpass
import os
import re
import select
import shutil
import subprocess
import sys
import time

from harness import BUILD, DEPS, PATIENCE, PROGRAMS, ROOT, environment, lacking, wait_until
from launchers import ANY_MACHINE

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HOST = "gpu1"
SLURM = DEPS / "slurm/usr"
PROMPT = "=prompt="
CLIENTS = BUILD / "clients"
FRAMEWORK_JOBS = "train_jax.py", "train_tf.py"

# What differs from one run to the next: pids, which the manual writes as 424x, times and histories.
VARYING = {r"\b424\d\b": r"\d+", r"\b\d+\.\d s\b": r"[\d.]+ s", "[▁-█]+": "[▁-█]+"}

SLURM_SETTINGS = """
ClusterName=manual
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
ProctrackType=proctrack/pgid
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 State=IDLE
PartitionName=all Nodes=ALL Default=YES
"""


def steps_in(page):
    """Each command of its sessions, with the output that is shown for it."""
    sessions = "".join(re.findall(r"(?s)```console\n(.*?)```", page.read_text()))
    return [step.split("\n", 1) for step in re.split(r"(?m)^\$ ", sessions)[1:]]


def sh_commands_in(page):
    """Each command of its `sh` blocks, which show no output, on one line and without comments."""
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", page.read_text()))
    lines = re.sub(r"(?m)(^|\s)#.*", "", blocks).replace("\\\n", " ").splitlines()
    return [" ".join(line.split()) for line in lines if line.strip()]


def pattern_for(shown):
    """`...` stands for any lines, or for any part of one. The widths of columns don't matter."""
    stand_ins = {r" *\.\.\. *": ".*", **VARYING, " +": " +"}
    parts = re.compile("|".join(f"({each})" for each in [*stand_ins, "."]))

    def of_part(found):
        return [*stand_ins.values(), re.escape(found[0])][found.lastindex - 1]

    return "".join(
        r"(.*\n)*?" if line == "..." else f" *{parts.sub(of_part, line.strip())}\n"
        for line in shown.splitlines()
    )


class Shell:
    def __init__(self, process, folder):
        self._process, self._folder = process, folder

    def type(self, command, shown=None):
        """Returns what it prints. A job in the background is heard until that is as `shown`."""
        line = f"{{ {command}\n}} </dev/null; status=$?; echo {PROMPT}; (exit $status)\n"
        os.write(self._process.stdin.fileno(), line.encode())
        heard, deadline = b"", time.monotonic() + 4 * PATIENCE
        while True:
            text, prompts = re.subn(f"{PROMPT}\n", "", heard.decode(errors="replace"))
            text = text.replace(str(self._folder), "/data").replace(f"{ROOT}/tests/clients", "/src")
            if prompts and (not command.endswith("&") or re.fullmatch(pattern_for(shown), text)):
                return text
            output = self._process.stdout.fileno()
            assert select.select([output], [], [], max(deadline - time.monotonic(), 0))[0], text
            more = os.read(output, 1 << 16)
            assert more, text
            heard += more

    def start_slurm(self):
        folder = self._folder / ".slurm"
        folder.mkdir()
        (plugins,) = SLURM.glob("lib/*/slurm-wlm")
        names = {"host": HOST, "user": getpass.getuser(), "folder": folder, "plugins": plugins}
        (folder / "conf").write_text(SLURM_SETTINGS.format(**names))
        self.type(f"export SLURM_CONF={folder}/conf PATH=$PATH:{SLURM}/bin:{SLURM}/sbin")
        self.type("ip address add 127.0.0.2 dev lo")  # With 127.0.0.1 alone, it resolves no name.
        self.type(f"LD_LIBRARY_PATH=$LD_LIBRARY_PATH:{plugins}")
        self.type("(slurmctld-wlm -D & slurmd-wlm -D &) >.slurm/log 2>&1")
        wait_until(lambda: self.type("sinfo --noheader --format %t") == "idle\n")


def provide_real_programs(folder, commands):
    """Gives the folder the files that `commands` need for llama.cpp, JAX or TensorFlow.

    Returns whether they use any of those programs, which run only through build/clients/on.
    """
    has_llama = "llama-" in commands
    jobs = [job for job in FRAMEWORK_JOBS if job in commands]
    if not has_llama and not jobs:
        return False
    import stand_ins  # Not at the top, because the bundle for a GPU's machine lacks it.

    if has_llama:
        stand_ins.need_llama()
        (folder / "model.gguf").symlink_to(CLIENTS / "model.gguf")
    for job in jobs:
        stand_ins.need_frameworks()
        shutil.copy(stand_ins.JOBS / job, folder)
    return True


@contextlib.contextmanager
def shell_in(folder, commands, mebibytes):
    """It has what the text `commands` needs, and the folder gets the programs that they name."""
    has_real_programs = provide_real_programs(folder, commands)
    has_pytorch = not has_real_programs and bool(re.search("python|pytest|torchrun", commands))
    has_slurm = "srun" in commands
    if has_slurm and not SLURM.exists():
        lacking("Slurm could not be installed")
    sandbox = shutil.which("bwrap") or lacking("bubblewrap is not installed")
    if has_pytorch and not (DEPS / "pytorch/bin/python").exists():
        lacking("PyTorch could not be installed")
    for program in ROOT / "tests/pytorch/train.py", PROGRAMS / "server", PROGRAMS / "solver":
        shutil.copy(program, folder)
    for name in "enabled.py", "test_model.py":
        if name in commands:
            shutil.copy(ROOT / "tests/in_python/programs" / name, folder)
    (folder / ".hosts").write_text(f"127.0.0.1 localhost {HOST}\n")
    python = DEPS / "pytorch/bin" if has_pytorch else os.path.dirname(sys.executable)
    variables = environment(
        preload=False,
        mib=mebibytes,
        PATH=f"{BUILD}/bin:{python}:/usr/bin:/bin",
        LD_LIBRARY_PATH=f"{PROGRAMS}/pytorch:" * has_pytorch + f"{PROGRAMS}/sim",
        PYTHONPATH=BUILD / "lib/python",
        PYTEST_PLUGINS="spillway.pytest_plugin",  # An installed copy has an entry point instead.
        HOME=folder,
        LANG="C.UTF-8",
    ) | {name: str(value) for name, value in ANY_MACHINE.items()}
    if "--share" in commands:
        variables["SIMCUDA_NODE"] = str(folder / ".node")
    command = [sandbox, "--dev-bind", "/", "/", "--bind", folder / ".hosts", "/etc/hosts"]
    command += ["--unshare-pid", "--proc", "/proc", "--die-with-parent", "--unshare-net"]
    if has_slurm:  # slurmd looks for its helper only there.
        command += ["--cap-add", "CAP_NET_ADMIN", "--tmpfs", "/usr/sbin"]
        command += ["--symlink", SLURM / "sbin/slurmstepd-wlm", "/usr/sbin/slurmstepd"]
    command += ["--unshare-uts", "--hostname", HOST]
    command += [CLIENTS / "on", str(mebibytes), "bash"] if has_real_programs else ["bash"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as process:
        try:
            shell = Shell(process, folder)
            if has_slurm:
                shell.start_slurm()
            yield shell
        finally:
            process.kill()
