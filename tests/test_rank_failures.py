"""Ranks that fail, die or stop, on gloo and on a stand-in for NCCL that hangs as NCCL does.

Each scenario is the first rank of a process of its own, so a hang is a failure and no more. Its
other ranks are forked from it, which saves their imports and gives them the scenario's faults.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from tiny import core_of, make_model
from torch import distributed

from rollout_engine import ArgumentError, EngineStateError, RolloutEngine
from rollout_engine.distributed import collectives, rank, rank_monitor
from rollout_engine.distributed.collectives import Collectives
from rollout_engine.distributed.rank import Rank
from rollout_engine.distributed.rank_process import RankProcess
from rollout_engine.layers.parameters import Parameters

pytestmark = pytest.mark.slow

PATIENCE = 90  # seconds before a scenario counts as hung
OUT_OF_MEMORY = "rank {}: OutOfMemoryError: CUDA out of memory"
KILLED = "rank {}: its process was ended by signal 9"

this = SimpleNamespace(rank=0)  # in each process


class ForkedRank(subprocess.Popen):
    def _execute_child(self, arguments, *_):
        self.pid = os.fork()
        if not self.pid:
            this.rank = int(arguments[3])
            rank.main(*map(int, arguments[3:]))
        self._child_created = True


def _first_rank(scenario, arguments):
    gc.freeze()  # or each collection would copy all of the parent's pages
    subprocess.Popen = ForkedRank
    rank_monitor._GRACE_SECONDS = 0.5
    torch.set_num_threads(1)
    scenario(*arguments)
    assert not psutil.Process().children()


def run(scenario, *arguments, status=0):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pytest", "rollout_engine", "transformers.models.llama.modeling_llama"]
    )
    process = context.Process(target=_first_rank, args=(scenario, arguments))
    process.start()
    try:
        deadline = time.monotonic() + PATIENCE
        while process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.02)
        assert process.exitcode == status
    finally:
        process.kill()


def open_engine(ranks=2, **options):
    model = make_model(num_key_value_heads=6)
    options |= {"tensor_parallel_size": ranks, "threads": ranks, "kv_cache_tokens": 256}
    return model, RolloutEngine.from_model(model, **options)


def sample(engine):
    return engine.generate_group([1, 2, 3], max_new_tokens=2, seed=0)


def inject(owner, method, fault, at_rank):
    """The fault comes before each call of the method, while the returned switch is on."""
    original, switch = getattr(owner, method), multiprocessing.RawValue("b", True)

    def faulty(*arguments, **keywords):
        if this.rank == at_rank and switch.value:
            fault()
        return original(*arguments, **keywords)

    setattr(owner, method, faulty)
    return switch


def run_out_of_memory():
    raise torch.cuda.OutOfMemoryError("CUDA out of memory")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(10 * PATIENCE)


def fail_while_opening(owner, method, fault, message):
    inject(owner, method, fault, at_rank=1)
    with pytest.raises(EngineStateError, match=message.format(1)):
        open_engine()


@pytest.mark.parametrize(
    ("owner", "method", "fault", "message"),
    [
        (Rank, "__init__", die, KILLED),
        (Collectives, "connect", die, KILLED),
        (Collectives, "connect", run_out_of_memory, OUT_OF_MEMORY),
        (Collectives, "receive", run_out_of_memory, OUT_OF_MEMORY),
        (Rank, "start", run_out_of_memory, OUT_OF_MEMORY),
    ],
)
def test_a_failure_while_the_engine_opens(owner, method, fault, message):
    run(fail_while_opening, owner, method, fault, message)


def be_refused_by_another_rank():
    def refuse():
        raise ArgumentError("device cuda:1 has 0.1 GiB free")

    inject(Rank, "__init__", refuse, at_rank=1)
    with pytest.raises(ArgumentError, match=r"rank 1: .*cuda:1 has 0\.1 GiB"):
        open_engine()


def test_a_rank_without_room_refuses_the_options_as_one_device_does():
    run(be_refused_by_another_rank)


def fail_later(owner, method, fault, message, at_rank, ranks):
    switch = inject(owner, method, fault, at_rank)
    switch.value = False
    model, engine = open_engine(ranks)
    switch.value = True
    with pytest.raises(EngineStateError, match=message.format(at_rank)) as caught:
        sample(engine)
        engine.sleep(level=2)
        engine.update_weights(model)
        engine.wake()
    if fault is run_out_of_memory:
        assert "in run_out_of_memory" in str(caught.value.__cause__)
    assert not psutil.Process().children()
    with pytest.raises(EngineStateError, match=message.format(at_rank)):
        engine.update_weights(model)
    engine.close()


@pytest.mark.parametrize(
    ("owner", "method", "fault", "message", "at_rank", "ranks"),
    [
        (Collectives, "_call", run_out_of_memory, OUT_OF_MEMORY, 0, 2),
        (Collectives, "_call", run_out_of_memory, OUT_OF_MEMORY, 2, 3),
        (Collectives, "_call", die, KILLED, 2, 3),
        (Collectives, "_call", stop, "rank {}: its process was stopped", 1, 2),
        (Rank, "release", die, KILLED, 1, 2),
        (Parameters, "write", run_out_of_memory, OUT_OF_MEMORY, 1, 2),
        (Rank, "reserve", die, KILLED, 1, 2),
    ],
)
def test_a_failure_in_a_step_an_update_sleep_or_wake(owner, method, fault, message, at_rank, ranks):
    run(fail_later, owner, method, fault, message, at_rank, ranks)


def wake_without_memory(at_rank):
    def refuse():
        raise EngineStateError("cuda:1 has 0.1 GiB free")

    releases = multiprocessing.RawValue("i", 0)

    def count():
        releases.value += 1

    switch = inject(Rank, "reserve", refuse, at_rank)
    inject(Rank, "release", count, 1 - at_rank)
    _, engine = open_engine()
    with engine:
        expected = sample(engine)
        engine.sleep()
        with pytest.raises(EngineStateError, match=f"^rank {at_rank}: cuda:1 has 0.1 GiB free"):
            engine.wake()
        assert engine.asleep and releases.value == 2  # the other rank gave its memory back
        switch.value = False
        engine.wake()
        assert sample(engine) == expected


@pytest.mark.parametrize("at_rank", [0, 1])
def test_a_rank_without_memory_to_wake_leaves_the_engine_asleep_and_usable(at_rank):
    run(wake_without_memory, at_rank)


def close_beside_a_stuck_step():
    entered = multiprocessing.RawValue("b", False)

    def note_and_hang():
        entered.value = True
        hang()

    inject(Rank, "run", note_and_hang, at_rank=1)
    _, engine = open_engine()
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(sample, engine)
        while not entered.value:
            time.sleep(0.01)
        engine.close()
        with pytest.raises(EngineStateError, match="did not finish"):
            step.result()


def wait_for_a_stuck_step():
    inject(Rank, "run", hang, at_rank=1)
    _, engine = open_engine()
    rank_monitor._COMMAND_SECONDS = 0.5
    with pytest.raises(EngineStateError, match="did not finish"):
        sample(engine)


def close_with_a_stopped_rank(explicitly):
    _, engine = open_engine()
    [child] = psutil.Process().children()
    child.suspend()
    if explicitly:
        engine.close()
    else:
        weakref.finalize._exitfunc()  # as at the interpreter's exit
    assert not child.is_running()


def drop_the_engine_in_a_fork_and_then_here():
    _, engine = open_engine()
    if not (pid := os.fork()):
        weakref.finalize._exitfunc()
        os._exit(0)
    os.waitpid(pid, 0)
    sample(engine)
    del engine
    gc.collect()


@pytest.mark.parametrize(
    "scenario",
    [
        (close_beside_a_stuck_step,),
        (wait_for_a_stuck_step,),
        (close_with_a_stopped_rank, True),
        (close_with_a_stopped_rank, False),
        (drop_the_engine_in_a_fork_and_then_here,),
    ],
    ids=lambda scenario: scenario[0].__name__,
)
def test_closing_never_hangs_and_leaves_no_process(scenario):
    run(*scenario)


def be_killed(file):
    _, _engine = open_engine()
    [child] = psutil.Process().children()
    child.suspend()
    file.write_text(str(child.pid))
    die()


def test_no_rank_outlives_a_first_rank_that_is_killed(tmp_path):
    run(be_killed, tmp_path / "pid", status=-signal.SIGKILL)
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + PATIENCE
    with pytest.raises(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        raise psutil.ZombieProcess(pid)


def open_on_a_thread_that_ends():
    with ThreadPoolExecutor(1) as pool:
        _, engine = pool.submit(open_engine).result()
    with engine:
        assert sample(engine) == sample(engine)


def test_the_ranks_outlive_the_thread_that_made_the_engine():
    run(open_on_a_thread_that_ends)


class Nccl:
    """Moves the data over gloo, and blocks where torch's NCCL group would.

    A collective whose peer has gone waits for the abort, and then returns as if all were well.
    The abort holds the lock that collectives need, until the graphs have been freed.
    """

    Options = staticmethod(lambda: SimpleNamespace(config=SimpleNamespace()))

    def __init__(self, store, rank, ranks, options):
        Nccl.environment, Nccl.debug_level = dict(os.environ), distributed.get_debug_level()
        self._arguments = store, rank, ranks
        self._lock, self._aborted = threading.Lock(), threading.Event()

    def eager_connect_single_device(self, device):
        self._gloo = collectives._gloo_group(*self._arguments, "127.0.0.1")

    def _allgather_base(self, *arguments):
        return self._collective(self._gloo._allgather_base, arguments)

    def alltoall_base(self, *arguments):
        return self._collective(self._gloo.alltoall_base, arguments)

    def _collective(self, function, arguments):
        with self._lock:
            assert not self._aborted.is_set()
        self.entered.value = True
        try:
            function(*arguments).wait()
        except RuntimeError:
            self._aborted.wait()
            self.events.append("collective ends")
        return SimpleNamespace(wait=lambda: True)

    def abort(self):
        with self._lock:
            self.events.append("abort begins")
            self._aborted.set()
            while self.graphs:
                time.sleep(0.01)
            self.events.append("abort ends")


def use_the_stand_in():
    Nccl.graphs, Nccl.events = weakref.WeakSet(), []
    Nccl.entered = multiprocessing.RawValue("b", False)
    distributed.ProcessGroupNCCL = Nccl
    collectives._uses_nccl = lambda device: True


def fail_on_nccl(fault, message):
    def fail_once_the_first_rank_waits():
        while not Nccl.entered.value:
            time.sleep(0.01)
        fault()

    use_the_stand_in()
    switch = inject(Collectives, "_call", fail_once_the_first_rank_waits, at_rank=1)
    switch.value = False
    _, engine = open_engine()
    Nccl.graphs.add(core_of(engine).model.executor._first.runner)
    Nccl.entered.value, switch.value = False, True
    with pytest.raises(EngineStateError, match=message.format(1)) as caught:
        sample(engine)
    assert Nccl.events == ["abort begins", "collective ends", "abort ends"], caught.value


@pytest.mark.parametrize(("fault", "message"), [(die, KILLED), (run_out_of_memory, OUT_OF_MEMORY)])
def test_nccl_is_aborted_and_the_graphs_are_freed_although_the_error_is_kept(fault, message):
    run(fail_on_nccl, fault, message)


def fail_in_the_last_collective():
    """As in a replayed graph, where the first rank makes no further call that could raise."""
    use_the_stand_in()
    peers = Collectives(0, 2)
    monitor = rank_monitor.RankMonitor(2, RankProcess, peers.abort)
    peers._group, peers._nccl = Nccl(None, 0, 2, None), True
    aborted = peers._group._aborted
    monitor.start()
    with pytest.raises(EngineStateError, match=KILLED.format(1)), monitor.watching():
        monitor.processes[0].kill()
        aborted.wait()
    monitor.close(lambda: None)


def test_a_step_that_an_abort_has_cut_short_gives_no_result():
    run(fail_in_the_last_collective)


def close_on_nccl():
    use_the_stand_in()
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    distributed.set_debug_level(distributed.DebugLevel.DETAIL)
    before = dict(os.environ)
    _, engine = open_engine(backend="cuda", device="cpu")
    for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "RETHROW_CUDA_ERRORS"):
        assert Nccl.environment[f"TORCH_NCCL_{name}"] == "0"
    assert Nccl.debug_level == distributed.DebugLevel.OFF
    assert {name: value for name, value in os.environ.items() if "NCCL" in name} == {
        name: value for name, value in before.items() if "NCCL" in name
    }
    assert distributed.get_debug_level() == distributed.DebugLevel.DETAIL

    first = core_of(engine).model.executor._first
    Nccl.graphs |= {first.runner, first.model.kernels.target}  # each holds graphs on a GPU
    engine.close()
    assert Nccl.events == ["abort begins", "abort ends"]


def test_only_our_group_has_its_watchdog_disarmed_and_closing_frees_all_that_holds_graphs():
    pytest.importorskip("triton")
    run(close_on_nccl)


def close_while_the_abort_hangs():
    use_the_stand_in()
    _, engine = open_engine()
    Nccl.graphs.add(sys)  # which is never freed
    rank_monitor._CLOSE_SECONDS = 2
    engine.close()
    assert Nccl.events == ["abort begins"]


def test_an_abort_that_hangs_is_left_behind():
    run(close_while_the_abort_hangs)
