"""Users' code runs in workers, and its hangs and crashes reach only the stream that meets them."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline
import feedline_server as fs
from feedline_server.host import deadlines
from feedline_server.host.deadlines import Deadline, HungError, Patience
from feedline_server.host.shared_arrays import SharedArrays
from feedline_server.server import reloading
from feedline_server.sources.tabular import source
from tests.capped import capped_server
from tests.processes import children_running, eventually, get, run_python, running

ROWS = fs.Rows([{"x": number} for number in range(30)])
WORKER = "feedline_server.user_code.worker_main"


def rows_of(client, name=None, **settings):
    len(client.stream(name, batch_size=1))
    with client.stream(name, **{"batch_size": 30, "shuffle": False} | settings) as stream:
        return next(stream)


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(deadlines, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr(deadlines, "STREAM_SECONDS", 0.5)
    monkeypatch.setattr(deadlines, "SLOWEST_FACTOR", 0)


def test_pixels_lie_in_shared_memory_and_not_in_the_message():
    ours = SharedArrays()
    theirs, pixels = SharedArrays(os.dup(ours.file.handle)), np.arange(1 << 20, dtype=np.uint8).reshape(64, -1)
    request = ours.pack({"image": pixels})
    reply = theirs.pack(kept := theirs.keep(theirs.unpack(request)["image"][::-1]))
    assert len(request.outline) + len(reply.outline) < 1000
    kept[0, 0] = 77
    assert ours.unpack(reply)[0, 0] == 77
    assert np.array_equal(ours.unpack(reply)[1:], pixels[::-1][1:])
    assert np.array_equal(request.unpack(ours._memory)["image"], pixels)


def test_closures_reach_a_worker_with_their_arrays_and_memos_and_may_reuse_a_buffer(serve):
    table, buffer = np.arange(1e5), np.zeros(5000)

    @functools.cache
    def look_up(number):
        return table[number]

    def step(record):
        buffer[:] = look_up(int(record["x"]))
        return {"large": buffer, "small": buffer[:2], "pid": os.getpid()}

    features = rows_of(client := serve(fs.Pipeline(ROWS, [fs.NumpyMap(step)]))).features
    assert features["large"][:, -1].tolist() == features["small"][:, 0].tolist() == [*range(30)]
    assert os.getpid() not in features["pid"]
    client.server.stop()
    eventually(lambda: not psutil.pid_exists(features["pid"][0]))


def test_a_worker_sees_the_values_that_a_program_has_set_in_its_modules(serve, tmp_path, monkeypatch):
    (tmp_path / "knobs.py").write_text("scale = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    import knobs

    try:
        knobs.scale = 3
        client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(lambda record: {"x": record["x"] * knobs.scale})]))
        assert rows_of(client).features["x"][:3].tolist() == [0, 3, 6]
        assert "threads, where" not in client.server.summary
    finally:
        del sys.modules["knobs"]


def test_a_file_that_gives_other_values_each_time_is_served_with_the_servers(serve, tmp_path):
    (file := tmp_path / "pipelines.py").write_text(
        "import os, feedline_server as fs\nPID = os.getpid()\n"
        "step = fs.NumpyMap(lambda record: {'loaded in': PID, 'runs in': os.getpid()})\n"
        "pipelines = {'train': fs.Pipeline(fs.Rows([{'x': 1}]), [step])}"
    )
    features = rows_of(serve(file)).features
    assert features["loaded in"][0] == os.getpid() != features["runs in"][0]


def test_a_crash_fails_its_stream_or_makes_a_bad_sample(serve):
    def fragile(record):
        return crash() if record["x"] == 13 else record

    pipelines = {mode: fs.Pipeline(ROWS, [fs.NumpyMap(fragile, on_error=mode)]) for mode in ("fail", "fill")}
    client = serve(pipelines | {"filter": fs.Pipeline(ROWS, [fs.Filter(fragile, on_error="fill")])})
    with pytest.raises(feedline.BadDataError, match=r"'rows:13' failed: NumpyMap\(fragile\) crashed.*signal 11"):
        rows_of(client, "fail")
    with pytest.warns(feedline.BadSampleWarning, match="rows:13"):
        batch = rows_of(client, "fill")
    others = [number for number in range(30) if number != 13]
    assert batch.features["x"][batch.valid].tolist() == rows_of(client, "filter").features["x"].tolist() == others


def test_workers_do_not_repeat_each_others_unkeyed_draws(serve):
    generator = np.random.default_rng(0)
    step = fs.NumpyMap(lambda record: {"x": generator.random(), "pid": os.getpid()})
    pipeline = fs.Pipeline(ROWS, [step], deterministic=False)
    one, other = (set(rows_of(serve(pipeline)).features["x"]) for _ in range(2))
    assert len(one | other) == 60


def test_a_worker_that_something_else_has_killed_costs_nothing(serve):
    client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(lambda record: {**record, "pid": os.getpid()})]), shared_cache=0)
    os.kill(rows_of(client).features["pid"][0], signal.SIGKILL)
    assert rows_of(client).features["x"].tolist() == [*range(30)]


def dying(folder, *signals):
    """Returns what ends the calling process with the next of these signals, for as long as there is one."""

    def die():
        if (count := len(list(folder.iterdir()))) < len(signals):
            (folder / str(count)).touch()
            os.kill(os.getpid(), signals[count])

    folder.mkdir()
    return die


@pytest.mark.heavy
@pytest.mark.parametrize("signals", [(signal.SIGKILL, signal.SIGSEGV), (signal.SIGHUP, signal.SIGHUP)])
def test_only_a_second_crash_makes_a_bad_sample(serve, tmp_path, signals):
    die = dying(tmp_path / "deaths", *signals)
    client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(lambda row: (row["x"] == 13 and die()) or row, on_error="fill")]))
    if signal.SIGHUP in signals:
        with pytest.raises(feedline.BadDataError, match=r"'rows:13' failed: .* did not finish: .* signal 1,"):
            rows_of(client)
    assert rows_of(client).valid.all()


@pytest.mark.heavy
def test_a_generator_that_is_killed_again_and_again_loses_no_input(serve, tmp_path):
    die = dying(tmp_path / "deaths", *[signal.SIGKILL] * 3)

    def samples(number):
        yield {"x": die() or number}

    batch = rows_of(serve(fs.Pipeline(fs.Generated(range(3), samples)), threads=1), batch_size=3)
    assert (batch.features["x"].tolist(), batch.valid.all()) == ([0, 1, 2], True)


@pytest.mark.heavy
def test_a_function_that_no_worker_can_get_runs_in_threads_with_a_deadline(serve, impatient):
    lock, ended = threading.Lock(), threading.Event()

    def spinning(record):
        try:
            while record["x"] == 13 and not lock.locked():
                pass
        finally:
            ended.set() if record["x"] == 13 else None
        return record

    client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(spinning)]))
    assert "NumpyMap(spinning) runs in the server's threads" in client.server.summary
    with pytest.raises(feedline.BadDataError, match=r"'rows:13' failed: NumpyMap\(spinning\) did not return"):
        rows_of(client)
    assert ended.wait(30)


@pytest.mark.heavy
def test_a_trainer_that_gives_up_first_is_told_the_step_and_the_sample_each_time(serve, tmp_path):
    """A hang costs a worker, whose successor loads for longer than the timeout. Several hangs take all the turns."""
    (file := tmp_path / "pipelines.py").write_text(
        "import os, time, feedline_server as fs\n"
        "def stuck(record):\n    time.sleep(1000 * (record['x'] == 13))\n    return record\n"
        f"parts = 120 * os.path.exists({str(tmp_path / 'slow')!r})\n"
        "model = [time.sleep(0.02) or os.urandom(100_000) for _ in range(parts)]\n"
        "pipelines = {'train': fs.Pipeline(fs.Rows([{'x': x} for x in range(30)]), [fs.NumpyMap(stuck)])}"
    )
    server = serve(file, threads=1).server
    (tmp_path / "slow").touch()

    def give_up(_=None):
        with (
            feedline.connect(server.target, timeout=2) as client,
            pytest.raises(feedline.StalledError, match=r"on 'rows:13': NumpyMap\(stuck\) has not returned"),
        ):
            rows_of(client)

    give_up()
    give_up()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(give_up, range(4)))


@pytest.mark.heavy
def test_a_retry_of_a_call_that_hangs_in_a_thread_names_the_same_sample(serve, impatient):
    (lock := threading.Lock()).acquire()
    client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(lambda row: (row["x"] == 13 and lock.acquire() and row) or row)]))
    for _ in range(2):
        with pytest.raises(feedline.BadDataError, match=r"'rows:13' failed: NumpyMap.* did not return"):
            rows_of(client)
    lock.release()


@pytest.mark.heavy
def test_a_hung_input_of_a_generator_is_named_and_the_others_are_served(serve, impatient):
    def samples(name):
        yield {"x": 1}
        time.sleep(1000 if name == "stuck" else 0)

    client = serve(fs.Pipeline(fs.Generated(["a", "stuck", "b"], samples)), code_timeout=1)
    with pytest.warns(feedline.BadSampleWarning):
        (error,) = rows_of(client).errors
    assert error.key == "stuck:0"
    assert "after 1 sample, the generator did not return" in error.cause


@pytest.mark.heavy
def test_tensorflow_code_that_hangs_has_a_deadline(serve, impatient):
    import tensorflow as tf

    released = threading.Event()

    def held(x):
        def wait(value):
            released.wait(60 * bool(np.any(value == 13)))
            return value

        return tf.ensure_shape(tf.numpy_function(wait, [x], x.dtype, stateful=False), x.shape)

    def dataset(*_):
        return tf.data.Dataset.range(30).map(held)

    def on_batches(features, labels):
        return held(features["x"]), labels

    pipelines = {
        "map": fs.Pipeline(ROWS, [fs.Map(lambda record: {"x": held(record["x"])}, shapes={"x": []})]),
        "batches": fs.Pipeline(ROWS, batch_steps=[fs.BatchMap(on_batches)]),
        "live": fs.Pipeline(fs.LiveDataset(dataset)),
        "cached": fs.Pipeline(fs.TFDataset(dataset, version="1")),
    }
    try:
        client = serve(pipelines, code_timeout=1)
        for name, message in [("map", r"'rows:13' failed: Map\("), ("batches", r"'rows:13' failed: BatchMap\(")]:
            with pytest.raises(feedline.BadDataError, match=f"{message}.* did not return"):
                list(client.stream(name, batch_size=1, shuffle=False, epochs=1))
        with pytest.raises(feedline.BadDataError, match=r"at element 13, LiveDataset\(dataset\) did not return"):
            next(client.stream("live", batch_size=30))
        with pytest.raises(feedline.UnavailableError, match=r"TFDataset\(dataset\) did not return"):
            rows_of(client, "cached")
    finally:
        released.set()


@pytest.mark.heavy
@pytest.mark.parametrize("in_main_thread", [True, False])
def test_a_reload_that_hangs_fails_and_the_next_one_works(serve, tmp_path, impatient, monkeypatch, in_main_thread):
    text = "import time, feedline_server as fs\npipelines = {'train': fs.Pipeline(fs.Rows([{'x': 1}]))}\n"
    (file := tmp_path / "pipelines.py").write_text(text)
    client = serve(file)
    file.write_text(text + "for _ in range(1000): time.sleep(1)")
    with monkeypatch.context() as patch:
        patch.setattr(deadlines, "BACKGROUND_SECONDS", 0.1)
        if not in_main_thread:
            patch.setattr(threading, "main_thread", object)
        with pytest.raises(fs.PipelineError, match=r"pipelines\.py: the file did not return"):
            client.server.reload()
    file.write_text(text.replace("1}", "2}"))
    client.server.reload()
    assert rows_of(client).features["x"].tolist() == [2]


@pytest.mark.heavy
def test_a_reload_that_hangs_on_storage_fails_and_the_next_one_works(serve, tmp_path, impatient, monkeypatch):
    (file := tmp_path / "rows.csv").write_text("x\n1\n")
    monkeypatch.setattr(reloading, "_STILL_SECONDS", 1.0)
    client, answers = serve(fs.Pipeline(fs.Csv(file))), threading.Event()
    file.write_text("x\n22\n")
    with monkeypatch.context() as patch:
        patch.setattr(source, "find_files", lambda *_: answers.wait())
        with pytest.raises(fs.PipelineError, match="opening it stands still"):
            client.server.reload()
    client.server.reload()
    answers.set()
    assert rows_of(client).features["x"].tolist() == [22]


@pytest.mark.parametrize(
    ("running", "queued", "for_trainer", "slowest", "seconds"),
    [
        (0, 0, True, 0, 50),
        (1, 0, True, 0, 50),
        (0.1, 0.9, True, 0, 500),
        (1, 0, True, 30, 600),
        (0, 0, True, None, 300),
        (0, 0, False, 0, 300),
        (1, 0, False, 0, 3600),
    ],
    ids=["blocked", "spinning", "starved of CPU", "slow before", "first call", "blocked fill", "computing fill"],
)
def test_how_long_code_may_take(monkeypatch, running, queued, for_trainer, slowest, seconds):
    class Clock:
        now = 0
        monotonic = staticmethod(lambda: Clock.now)

    monkeypatch.setattr(deadlines, "time", Clock)
    monkeypatch.setattr(Deadline, "_scheduled", lambda self: {"thread": (running * Clock.now, queued * Clock.now)})
    deadline = Deadline(patience := Patience())
    deadline._for_trainer = for_trainer
    if slowest is not None:
        patience.note_return(slowest)
    with suppress(HungError):
        while Clock.now < 10_000:
            Clock.now += 1
            deadline.check()
    assert Clock.now == pytest.approx(seconds, abs=2)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the system does not count waiting for a CPU")
def test_the_work_of_a_program_that_the_code_has_started_counts_as_its_own():
    with running(["sh", "-c", "sh -c 'echo $$; exec sleep 60'; true"]) as shell:
        inner = shell.stdout.readline().strip()
        try:
            assert Deadline(Patience(), shell.pid)._scheduled().keys() == {str(shell.pid), inner}
        finally:
            os.kill(int(inner), signal.SIGKILL)


FAULTY = """
import ctypes, os, time
import numpy as np
import feedline_server as fs

def faulty(record):
    if record["x"] == 13:
        {fault}
    return record

rows = fs.Rows([{{"x": number}} for number in range(30)])
pipelines = {{
    "broken": fs.Pipeline(rows, [fs.NumpyMap(faulty)]),
    "healthy": fs.Pipeline(rows, [fs.NumpyMap(lambda record: {{"x": -record["x"]}})]),
}}
"""


def faulty_server(tmp_path, fault, *flags, **options):
    (file := tmp_path / "pipelines.py").write_text(FAULTY.format(fault=fault))
    return capped_server(file, "--threads", 2, "--shared-cache", 0, *flags, seconds=120, **options)


def assert_unharmed(server, client):
    assert rows_of(client, "healthy").features["x"].tolist() == [-number for number in range(30)]
    assert get(f"{server.http_url}/healthz")[0] == 200


@pytest.mark.heavy
def test_a_map_that_hangs_harms_no_other_stream_however_often_it_is_tried(tmp_path):
    with faulty_server(tmp_path, "time.sleep(1000)", "--processes", 1, stderr=subprocess.PIPE) as server:
        with feedline.connect(server.target, timeout=30) as client, feedline.connect(server.target, timeout=1) as hasty:
            for attempt in range(3):
                with pytest.raises(feedline.StalledError):
                    rows_of(hasty, "broken")
                if attempt == 1:
                    server.send_signal(signal.SIGHUP)
                assert_unharmed(server, client)
            with client.stream("broken", batch_size=1, shuffle=False, rank=0, world_size=2, epochs=1) as even:
                assert [batch.ids[0] for batch in even] == [*range(0, 30, 2)]
        assert any("'rows:13' failed: NumpyMap(faulty) had not returned" in line for line in server.stderr)


@pytest.mark.heavy
def test_a_map_that_hangs_is_named_and_its_worker_ends(serve, impatient, tmp_path):
    def stuck(record):
        if record["x"] == 13:
            (tmp_path / "pid").write_text(str(os.getpid()))
            time.sleep(1000)
        return record

    client = serve(fs.Pipeline(ROWS, [fs.NumpyMap(stuck, on_error="fill")]))
    with pytest.raises(feedline.BadDataError, match=r"'rows:13' failed: NumpyMap\(stuck\) did not return"):
        rows_of(client)
    eventually(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))


@pytest.mark.heavy
def test_a_hang_on_a_sample_that_is_tried_at_the_start_is_left_for_its_stream(serve, impatient):
    step = fs.NumpyMap(lambda record: time.sleep(1000 * (record["x"] == 29)) or record)
    assert len(rows_of(serve(fs.Pipeline(ROWS, [step])), batch_size=1, rank=0, world_size=2).ids) == 1


@pytest.mark.heavy
def test_a_segfault_ends_no_process_of_the_server_and_workers_die_with_it(tmp_path):
    with faulty_server(tmp_path, "ctypes.string_at(0)", "--processes", 2, mib=2048) as server:
        (secondary,) = children_running("feedline_server.server.secondary", server.pid)
        with feedline.connect(server.target) as client:
            with pytest.raises(feedline.BadDataError, match=r"'rows:13' failed: NumpyMap\(faulty\) crashed"):
                rows_of(client, "broken")
            assert_unharmed(server, client)
        workers = [*children_running(WORKER, server.pid), *children_running(WORKER, secondary.pid)]
        assert workers
        assert secondary.is_running()
        server.kill()
        eventually(lambda: not any(map(is_alive, workers)))


@pytest.mark.heavy
def test_a_worker_that_outgrows_the_servers_memory_is_killed(tmp_path):
    fault = "[time.sleep(0.03) or np.ones(1 << 20) for _ in range(200)]"
    with faulty_server(tmp_path, fault, mib=1024) as server, feedline.connect(server.target) as client:
        with pytest.raises(feedline.BadDataError, match=r"'rows:13' failed: .* --memory has no room"):
            rows_of(client, "broken")
        assert_unharmed(server, client)


@pytest.mark.heavy
def test_the_workers_of_all_processes_count_towards_the_memory(tmp_path):
    """There is room for what one worker keeps. Either the idle worker or the growing one may be the one to give way."""
    (parents := tmp_path / "parents").mkdir()
    note = f"open('{parents}/%d' % os.getppid(), 'w').close()"
    keep = "setattr(np, 'kept', [time.sleep(0.02) or np.ones(1 << 20) for _ in range(130)])"
    with faulty_server(tmp_path, f"{note}; hasattr(np, 'kept') or {keep}", "--processes", 2, mib=2048) as server:
        refusals = []
        while len(os.listdir(parents)) < 2:  # Each connection reaches either process.
            with feedline.connect(server.target, timeout=60) as client:
                try:
                    rows_of(client, "broken")
                except feedline.BadDataError as error:
                    refusals.append(str(error))
        assert all("--memory has no room" in refusal for refusal in refusals)
        assert 1040 < server.peak_mib <= 2048


@pytest.mark.heavy
def test_a_program_without_a_file_or_a_guard_gets_workers():
    program = """
import os, feedline, feedline_server as fs
class Scale:
    def __init__(self, by): self.by = by
    def __call__(self, record): return {"x": record["x"] * self.by, "pid": os.getpid()}
server = fs.serve({"train": fs.Pipeline(fs.Rows([{"x": 2}]), [fs.NumpyMap(Scale(3))])})
with feedline.connect(server.target) as client:
    features = client.peek().features
print(features["x"][0], features["pid"][0] != os.getpid())
"""
    assert run_python(program) == "6 True\n"


def is_alive(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
