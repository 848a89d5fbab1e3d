"""`spillway top` and `spillway metrics`, the second under Debian's Prometheus."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from harness import (
    BUILD,
    COMMAND,
    DEPS,
    MiB,
    environment,
    lacking,
    play,
    run,
    spillway,
    started,
    wait_until,
)
from server import serving
from test_reading import HOSTILE

ALERTS = BUILD / "share/spillway/alerts.yml"
SPELT = r"\x1b[2J\x9b\n"


def top(folder, *jobs, **options):
    pids = [str(job.pid) for job in jobs]
    return json.loads(spillway(folder, "top", "--once", "--json", *pids, **options).stdout)[
        "processes"
    ]


@pytest.fixture
def jobs(tmp_path):
    """Three that have made all their requests. The first has spilled."""
    with (
        serving(tmp_path, "leak", 200, HOSTILE, mib=256, RANK=3, SLURM_JOB_ID=HOSTILE) as spilling,
        serving(tmp_path, "tidy", 20, device_limit="64M") as limited,
        serving(tmp_path, "leak", 1) as small,
    ):
        running = spilling, limited, small

        def are_up_to_date():
            seen = top(tmp_path, *running, status=None)
            return [each["requests"] for one in seen for each in one["devices"]] == [101] * 3

        wait_until(are_up_to_date)
        yield running


def test_its_figures_are_those_of_a_report(jobs, tmp_path):
    paths = spillway(
        tmp_path, "snapshot", *(str(job.pid) for job in jobs), "-o", "now"
    ).stdout.split()
    seen = {each["pid"]: each for each in top(tmp_path)}
    for job, path in zip(jobs, paths):
        (reported,) = json.loads((tmp_path / path).read_text())["devices"]
        (device,) = seen[job.pid]["devices"]
        shared = device.keys() & reported.keys()
        assert len(shared) == 12 and all(device[name] == reported[name] for name in shared)
        assert device["history"][-1] == device["bytes_in_use"]
    spilling, limited, _ = (seen[job.pid] for job in jobs)
    assert spilling["rank"] == 3 and spilling["devices"][0]["bytes_spilled"] > 40 * MiB
    assert limited["devices"][0]["bytes_limit"] == 64 * MiB

    header, *rows = spillway(
        tmp_path, "top", "--once", *(str(job.pid) for job in jobs)
    ).stdout.splitlines()
    assert header.split()[:4] == ["PID", "Rank", "GPU", "State"] and len(rows) == 3
    assert (
        re.match(rf" *{jobs[0].pid} +3 +0 +(busy|idle) +300\.0 MiB", rows[0]) and SPELT in rows[0]
    )


def allocate_and_watch(cuda):
    for _ in range(3000):
        cuda.free(cuda.allocate(100))
        time.sleep(0.0005)
    command = [sys.executable, COMMAND, "top", "--once", "--json", str(os.getpid())]
    (seen,) = json.loads(subprocess.check_output(command))["processes"]
    assert 0 < seen["devices"][0]["requests_per_second"] < 2000

    if (child := os.fork()) == 0:
        os._exit(
            any("spillway" in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
        )
    assert os.waitpid(child, 0)[1] == 0


def test_it_has_a_rate_and_a_forked_child_has_no_page(tmp_path):
    play(allocate_and_watch, tmp_path)


def test_in_a_pipe_it_follows_jobs_that_come_and_go_and_sigkill_leaves_nothing(tmp_path):
    shared_files = set(os.listdir("/dev/shm"))
    with started([sys.executable, COMMAND, "top"], tmp_path, preload=False) as watcher:

        def next_table_has(job):
            table = "".join(iter(watcher.stdout.readline, "\n"))
            assert table and "\x1b" not in table
            return bool(re.search(rf"(?m)^ *{job.pid} ", table))

        with serving(tmp_path, "leak", 1) as job:
            wait_until(lambda: next_table_has(job))
            job.kill()
        wait_until(lambda: not next_table_has(job))
        watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 130 and not list(tmp_path.iterdir())
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_files if "spillway" in name]
    assert "no process" in spillway(tmp_path, "top", "--once", str(job.pid), status=2).stderr


@pytest.mark.parametrize("columns", [40, 80])
def test_in_a_narrow_terminal_it_drops_columns_and_cuts_no_figure(columns, jobs):
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    command = [sys.executable, COMMAND, "top", *(str(job.pid) for job in jobs)]
    with subprocess.Popen(command, stdout=theirs, env=environment(preload=False)) as watcher:
        os.close(theirs)
        output = b""
        while b"\x1b[J" not in output:
            output += os.read(ours, 4096)
        watcher.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while True:
                output += os.read(ours, 4096)
    os.close(ours)
    assert output.endswith(b"\x1b[?1049l")
    lines = output.decode().split("\x1b[H")[1].split("\x1b[J")[0].split("\x1b[K\r\n")
    assert len(lines) == 4 and all(line.isprintable() and len(line) < columns for line in lines)
    assert "Spilled" in lines[0] and "300.0 MiB" in lines[1]


def test_another_users_jobs_cannot_be_read(jobs, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("it takes root to become another user")
    code = f"""
import os
from spillway.readers import live
assert live.running([{jobs[0].pid}])
os.setuid(65534)
print(live.running(), live.why_unseen({jobs[0].pid}))"""
    said = run([sys.executable, "-c", code], tmp_path, preload=False).stdout
    assert said.startswith("[] process") and "another user" in said


def prometheus_program(name):
    return (
        shutil.which(name, path=DEPS / "prometheus/usr/bin")
        or shutil.which(name)
        or lacking(f"no {name}")
    )


@pytest.mark.clients
def test_promtool_accepts_the_output_and_the_alert(jobs, tmp_path):
    text = spillway(tmp_path, "metrics").stdout
    assert all(line.isprintable() for line in text.split("\n"))
    promtool = prometheus_program("promtool")
    run([promtool, "check", "metrics"], tmp_path, stdin=text.encode(), preload=False)
    run([promtool, "check", "rules", ALERTS], tmp_path, preload=False)


@contextlib.contextmanager
def prometheus_scraping(target, folder):
    """Gives a function that answers a query with its series."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    scraping = {
        "job_name": "spillway",
        "honor_labels": True,
        "static_configs": [{"targets": [target]}],
    }
    intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    settings = {"global": intervals, "rule_files": [str(ALERTS)], "scrape_configs": [scraping]}
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(text):
        with contextlib.suppress(OSError):  # It is still starting.
            answer = opener.open(f"http://{address}/api/v1/query?query={urllib.parse.quote(text)}")
            return json.load(answer)["data"]["result"]

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]
    command = [prometheus_program("prometheus"), *options, f"--web.listen-address={address}"]
    with started(command, folder, preload=False) as server:
        yield query
        server.terminate()


@pytest.mark.clients
def test_prometheus_scrapes_it_and_forgets_a_job_that_has_ended(jobs, tmp_path):
    command = [sys.executable, COMMAND, "metrics", "--listen", "127.0.0.1:0"]
    with started(command, tmp_path, preload=False) as exporter:
        target = re.search(r"127\.0\.0\.1:\d+", exporter.stdout.readline())[0]
        assert "can't listen" in spillway(tmp_path, "metrics", "--listen", target, status=2).stderr
        with prometheus_scraping(target, tmp_path) as query:
            its = f'{{pid="{jobs[0].pid}"}}'
            wait_until(lambda: query("ALERTS" + its))
            (series,) = query("spillway_spilled_bytes" + its)
            (device,) = top(tmp_path, jobs[0])[0]["devices"]
            assert int(series["value"][1]) == device["bytes_spilled"] > 0
            labels = series["metric"]
            assert (labels["rank"], labels["uuid"]) == ("3", device["uuid"]) and SPELT in labels[
                "job"
            ]
            assert (
                '"document.title=1"' in query("spillway_process_info" + its)[0]["metric"]["command"]
            )

            jobs[0].kill()
            wait_until(lambda: query("spillway_spilled_bytes" + its) == [])
        exporter.terminate()


@pytest.mark.parametrize("address", ["9435", ":9435", "127.0.0.1", "127.0.0.1:99999"])
def test_it_listens_only_where_both_host_and_port_are_given(address, tmp_path):
    assert "host and port" in spillway(tmp_path, "metrics", "--listen", address, status=2).stderr
