"""Which secrets the tasks of a job accept. Each task here has folders of its own choice, and a clock that tests set."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from gpcalc import GPCalcWarning
from gpcalc.pool.launchers import meeting, secret_files, trust
from gpcalc.pool.launchers.cluster_job import ClusterJob
from gpcalc.pool.launchers.network import connect
from gpcalc.pool.launchers.secret_files import SecretFiles

pytestmark = pytest.mark.filterwarnings("error::gpcalc.GPCalcWarning")

JOB = SecretFiles("job 7").job


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(trust, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.fixture
def task(tmp_path, monkeypatch, clock):
    """`task(number, *folders)` begins a task's meeting. Nobody can write to a folder whose name begins with "no"."""
    monkeypatch.delenv("GPCALC_SECRET", raising=False)

    def begin(number, *names, identity="job 7", one_host=False):
        for name in names:
            if not name.startswith("no"):
                (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setattr(secret_files, "_folders", lambda: [tmp_path / name for name in names])
        job = ClusterJob(task=number, size=3, one_host=one_host, identity=identity)
        return stack.enter_context(trust.Trust(job, timeout=300))

    with contextlib.ExitStack() as stack:
        yield begin


def agreed(first, caller):
    """The secret with which a caller gets in, or None."""
    first.watch()
    caller.watch()
    return next((secret for claim, secret in caller.offers().items() if first.secret_for(claim) == secret), None)


def is_private(secret):
    return secret is not None and len(secret) == 32


def admits_by_id(first, number):
    first.watch()
    return first.secret_for(f"{JOB} {number} ") is not None


@pytest.mark.parametrize(
    ("firsts", "others"),
    [
        (["home"], ["home"]),
        (["no home", "work"], ["no home", "work"]),
        (["home 0", "work", "temporary 0"], ["home 1", "work", "temporary 1"]),
    ],
)
def test_any_shared_folder_gives_a_private_secret_at_once(task, firsts, others):
    first = task(0, *firsts)
    found = [agreed(first, task(number, *others)) for number in (1, 2)]
    assert all(map(is_private, found)) and found[0] != found[1]


@pytest.mark.parametrize("reader", [0, 1])
def test_a_folder_that_one_of_two_tasks_can_only_read(task, clock, monkeypatch, reader):
    def read_only(*_):
        raise OSError("Read-only file system")

    tasks = {1 - reader: task(1 - reader, "home")}
    monkeypatch.setattr(SecretFiles, "_write", read_only)
    tasks[reader] = task(reader, "home")
    assert is_private(agreed(tasks[0], tasks[1]))
    clock.seconds = 299
    assert not admits_by_id(tasks[0], 1)


@pytest.mark.parametrize(("firsts", "others"), [("home 0", "home 1"), ("no home", "no home")])
def test_with_no_shared_folder_the_job_starts_after_a_wait_and_a_warning(task, clock, firsts, others):
    first, other = task(0, firsts), task(1, others)
    clock.seconds = 19
    assert agreed(first, other) is None and not admits_by_id(first, 1)
    clock.seconds = 21
    with pytest.warns(GPCalcWarning, match="task 1 shares no folder.*Set GPCALC_SECRET"):
        assert agreed(first, other) == b""
    assert admits_by_id(first, 2)  # with no second warning


def test_a_task_whose_file_was_seen_is_never_admitted_by_the_id(task, clock):
    """Not if its calls are kept from getting through, and not once it has given up. Nor is a task that cannot exist."""
    first, sharing, apart = task(0, "home"), task(1, "home"), task(2, "elsewhere")
    first.watch()
    sharing.__exit__()
    clock.seconds = 299
    assert not any(admits_by_id(first, number) for number in (0, 1, 3))
    with pytest.warns(GPCalcWarning, match="task 2"):
        assert agreed(first, apart) == b""


def test_a_caller_that_has_seen_the_first_tasks_file_never_offers_the_id(task, clock):
    first, other = task(0, "home"), task(1, "home")
    other.watch()
    first.__exit__()
    clock.seconds = 299
    other.watch()
    assert other.offers() and all(map(is_private, other.offers().values()))


@pytest.mark.parametrize("one_host", [True, False])
def test_the_wait_is_long_where_a_shared_folder_is_expected(task, clock, tmp_path, monkeypatch, one_host):
    mounts = [("/", "ext4"), (tmp_path / "home", "ext4" if one_host else "nfs4")]
    table = [SimpleNamespace(mountpoint=str(place), fstype=kind) for place, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    first = task(0, "home", one_host=one_host)
    clock.seconds = 149
    assert not admits_by_id(first, 1)
    clock.seconds = 151
    with pytest.warns(GPCalcWarning):
        assert admits_by_id(first, 1)


def test_a_given_secret_admits_no_other_and_needs_no_file(task, clock, tmp_path, monkeypatch):
    monkeypatch.setenv("GPCALC_SECRET", "ours")
    first, other = task(0, "home"), task(1, "home")
    clock.seconds = 299
    assert agreed(first, other) == first.secret_for(f"{JOB} 2 ") == b"ours"
    assert not list((tmp_path / "home").iterdir())


def test_two_jobs_at_once_keep_apart(task, clock):
    ours = task(0, "home"), task(1, "home")
    theirs = task(0, "home", identity="job 8"), task(1, "home", identity="job 8")
    clock.seconds = 299
    assert is_private(agreed(*ours)) and is_private(agreed(*theirs)) and agreed(ours[0], theirs[1]) is None


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(path, 65534, 65534)


def replace_by_link(path):
    path.symlink_to(path.rename(path.with_name("target")))


def replace_by_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.chmod(0o640),
        lambda path: path.chmod(0o602),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(bytes(32)),  # another private file, which was given this name
        give_away,
        replace_by_link,
        replace_by_pipe,
    ],
)
def test_a_file_that_is_not_private_and_whole_counts_for_nothing(task, tmp_path, spoil):
    (claim,) = task(1, "home").offers()
    spoil(*(tmp_path / "home").iterdir())
    first = task(0, "home")
    assert first.secret_for(claim) is None
    assert is_private(agreed(first, task(1, "home")))


def test_a_claim_cannot_name_a_file_elsewhere(task):
    (claim,) = task(1, "elsewhere").offers()
    assert task(0, "home").secret_for(claim.replace(" .gpcalc", " ../elsewhere/.gpcalc")) is None


def test_no_secret_is_written_where_the_mode_is_ignored(task, tmp_path, monkeypatch):
    monkeypatch.setattr(secret_files, "_PRIVATE", 0o666)
    before = os.umask(0)
    try:
        assert task(1, "home").offers() == {}
    finally:
        os.umask(before)
    assert [path.read_bytes() for path in (tmp_path / "home").iterdir()] == [b""]


def test_the_files_of_killed_tasks_go_after_a_day(task, tmp_path):
    task(1, "home", identity="killed")
    (old,) = (tmp_path / "home").iterdir()
    os.utime(old, (time.time() - 25 * 3600,) * 2)
    task(1, "home", identity="waiting")
    task(0, "home")
    assert not old.exists() and len(list((tmp_path / "home").iterdir())) == 2


def test_a_handshake_meant_for_another_port_is_refused(monkeypatch):
    """Whoever holds one of a job's other ports could otherwise sit between a task and the first."""
    monkeypatch.setenv("GPCALC_SECRET", "ours")
    job = ClusterJob(size=2, identity="job 7")
    here, elsewhere, *_ = job.meeting_places()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        accepted = thread.submit(meeting._accept_at, listener, here, trust.Trust(job, 60), 1, 60)
        with pytest.raises(ConnectionError):
            connect(listener.getsockname(), elsewhere.seal + b"ours", "passed on")
        with connect(listener.getsockname(), here.seal + b"ours", "direct"), accepted.result()[0].connection:
            assert accepted.result()[0].introduction == "direct"
