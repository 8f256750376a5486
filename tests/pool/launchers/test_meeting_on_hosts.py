"""Where a job listens and whom it admits, with real tasks on hosts that have their own names and folders."""

import sys

import pytest

from benchmarks.hosts import Hosts
from tests.helpers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.hosts]

JOB = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "node0", "GPCALC_SECRET": ""}
ATTACH = "import gpcalc; gpcalc.attach({}); print('met', flush=True)"


@pytest.fixture
def hosts():
    with Hosts(2, named=True) as made:
        yield made


def start_task(hosts, number, folder, code, **variables):
    """The folder is the task's home, working folder and temporary folder."""
    folder.mkdir(exist_ok=True)
    variables |= JOB | {"RANK": str(number), "HOME": str(folder), "TMPDIR": str(folder)}
    return hosts.start(number, sys.executable, "-c", code, environment=variables, cwd=folder)


def held_back(hosts, number, folder, timeout):
    """A task that has made its imports, however long they take, and attaches once it gets a line."""
    code = f"import gpcalc; gpcalc.attach; print(flush=True); input(); {ATTACH.format(timeout)}"
    task = start_task(hosts, number, folder, code)
    task.stdout.readline()
    return task


def errors_of_success(first, other):
    output, errors = first.communicate(timeout=200)
    assert "met" in output and first.returncode == other.wait(60) == 0, errors
    return errors


def test_with_a_shared_home_the_id_is_not_enough_and_each_host_listens_on_one_interface(hosts, tmp_path):
    # Someone else's process has all the job's variables, but not the user's home.
    outsider = held_back(hosts, 1, tmp_path / "other user", timeout=2)
    compute = "calc = gpcalc.GPCalculator(launcher='attach').start(); print('started', flush=True); input()"
    first = start_task(hosts, 0, tmp_path, f"{ATTACH.format('')}; {compute}")
    wait_until(lambda: hosts.listening(0))
    assert hosts.listening(0) == [hosts.addresses[0]]
    (secret,) = tmp_path.glob(".gpcalc-*")
    assert secret.stat().st_mode & 0o777 == 0o600

    assert "cannot reach the first task" in outsider.communicate("\n", timeout=60)[1] and first.poll() is None

    other = start_task(hosts, 1, tmp_path, ATTACH.format(""))
    assert [first.stdout.readline(), first.stdout.readline()] == ["met\n", "started\n"]
    assert not list(tmp_path.glob(".gpcalc-*"))
    for host in range(2):  # what remains is gloo's
        assert set(hosts.listening(host)) == {hosts.addresses[host]}
    _, errors = first.communicate("\n", timeout=60)
    assert first.returncode == other.wait(60) == 0 and "Warning" not in errors, errors


def together(hosts, folders, timeout):
    tasks = [held_back(hosts, number, folder, timeout) for number, folder in enumerate(folders)]
    for task in tasks:
        print(file=task.stdin, flush=True)
    return tasks


def test_with_no_shared_folder_the_job_starts_with_a_warning(hosts, tmp_path):
    errors = errors_of_success(*together(hosts, [tmp_path / "0", tmp_path / "1"], timeout=10))
    assert errors.count("GPCalcWarning") == 1 and "Set GPCALC_SECRET" in errors


@pytest.mark.parametrize(
    "own_line",
    ["127.0.1.1 node0", "198.51.100.1 node0", "203.0.113.1 node0"],
    ids=["loopback, as on Debian", "another interface", "an address that it does not have"],
)
def test_a_first_host_that_knows_itself_by_another_address(hosts, tmp_path, own_line):
    assert hosts.start(0, "ip", "address", "add", "198.51.100.1/32", "dev", "lo").wait() == 0
    hosts.hosts_files[0].write_text(f"127.0.0.1 localhost\n{own_line}\n")
    assert "Warning" not in errors_of_success(*together(hosts, [tmp_path, tmp_path], timeout=10))


def test_a_task_that_is_stopped_while_it_waits_leaves_no_file(hosts, tmp_path):
    first = start_task(hosts, 0, tmp_path, ATTACH.format(""))
    wait_until(lambda: hosts.listening(0))
    first.terminate()
    assert first.wait(60) == 143 and not list(tmp_path.glob(".gpcalc-*"))
