"""The native code that runs a table of steps on the pool's threads.

Each thread starts on its own share of a step's tasks, which keeps data in its cache from step to step, and then takes
from the others' shares. Threads wait for tasks, never for each other, so a late helper delays nobody.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..llvm.builder import Function, Pointer, Variable
from ..llvm.toolchain import compile_module
from ..llvm.values import POINTER, Value
from ..processors.target import TARGETS, Target
from ..runtime.abi import ARRAY_DATA, INTERRUPTED, TUPLE_ITEMS, Context, Mailbox, PoolHeader, Step
from ..symbolic.dtypes import BOOL, I32, I64
from ..symbolic.index import Index, ceil_div
from .denormals import floating_point_mode

_SPINS_BEFORE_YIELDING = 2_000
_CHEAP_CLOCK = 6  # CLOCK_MONOTONIC_COARSE on Linux, which takes nanoseconds to read, and CLOCK_MONOTONIC on macOS
_SIGNAL_INTERVAL = 100_000_000  # nanoseconds; each look at the signals may have to wait for the GIL
_ITERATIONS_PER_CLOCK = 16


@functools.cache
def executor_code(target: Target) -> bytes:
    """Object code with `launch(context, arrays)` for callers and `serve(mailbox)` for workers."""
    plain = [other for other in TARGETS.values() if other.architecture == target.architecture][-1]
    work, serve, (launch, result) = _work(plain), _serve(plain), _launch(plain)
    declarations = work.declarations | serve.declarations | launch.declarations
    del declarations["work"]
    return compile_module(
        work.text("work") + serve.text("serve") + launch.text("launch", result) + "\n".join(declarations.values()),
        plain,
    )


def _follow(pointer: Pointer) -> Pointer:
    """The record whose address is stored at `pointer`."""
    return Pointer(pointer.load().convert("inttoptr", POINTER), I64)


def _number(pointer: Pointer) -> Index:
    return pointer.function.bind(pointer.load())


def _pause(k: Function) -> None:
    if k.target.architecture == "x86_64":
        k.call("llvm.x86.sse2.pause", None, 1)
    else:
        k.call("llvm.aarch64.isb", None, 1, k.const(15, I32))


def _wait_while(k: Function, condition: Callable[[], Value]) -> None:
    """Spin, and after a while offer the core to others: the thread that we wait for may need it."""
    spins = Variable(k.const(0))
    with k.repeat() as go_on:
        go_on(condition())
        _pause(k)
        spins.set(spins.get() + 1)
        with k.when(spins.get() > _SPINS_BEFORE_YIELDING):
            k.call("sched_yield", I32, 1)


def _heed_signals(k: Function, context: Pointer, pool: Pointer, deadline: Variable) -> None:
    """Once the `deadline` has passed, let Python run its signal handlers. One that raises ends the run."""
    clock = k.local(2, I64)
    k.call("clock_gettime", I32, 1, k.const(_CHEAP_CLOCK, I32), clock.address())
    now = clock.load() * 10**9 + (clock + 1).load()
    with k.when(now > deadline.get()):
        with k.when(deadline.get() > 0), floating_point_mode(k, k.const(False, BOOL)):
            gil = k.call(_follow(pool + PoolHeader.TAKE_GIL).base, I32, 1)
            with k.when(k.call(_follow(pool + PoolHeader.CHECK_SIGNALS).base, I32, 1) < 0):
                places = ((context + Context.EXCEPTION + n).address() for n in range(3))
                k.call(_follow(pool + PoolHeader.FETCH_ERROR).base, None, 1, *places)
                (context + Context.STOP).atomic("xchg", k.const(INTERRUPTED))
            k.call(_follow(pool + PoolHeader.RELEASE_GIL).base, None, 1, gil)
        deadline.set(now + _SIGNAL_INTERVAL)


def _work(target: Target) -> Function:
    k = Function(target, [POINTER, I64])
    context, me = Pointer(k.parameters[0], I64), k.bind(k.parameters[1])
    table, counters = _follow(context + Context.TABLE), _follow(context + Context.COUNTERS)
    threads, row = _number(context + Context.THREADS), _number(context + Context.COUNTER_ROW)
    scratch = ((context + Context.SCRATCH).load() + (context + Context.SCRATCH_BYTES).load() * k.index(me)).convert(
        "inttoptr", POINTER
    )
    profiled = ~(context + Context.CLOCKS).load().equals(0)
    timing = profiled & k.index(me).equals(0)
    done, due = Variable(k.const(0)), Variable(k.const(0))  # tasks since the last wait: this thread's, and all

    pool, deadline = _follow(context + Context.POOL), Variable(k.const(0))
    on_main_thread = k.call("pthread_self", I64, 1).equals((pool + PoolHeader.MAIN_THREAD).load())

    def running() -> Value:
        return (context + Context.STOP).atomic("load").equals(0)

    def read_clock(number: Index) -> None:
        with k.when(timing):
            k.call(
                "clock_gettime",
                I32,
                1,
                k.const(time.CLOCK_MONOTONIC, I32),
                (_follow(context + Context.CLOCKS) + 2 * number).address(),
            )

    position, iterations_done = Variable(k.const(0)), Variable(k.const(0))
    with floating_point_mode(k, (context + Context.FLUSH_DENORMALS).load() > 0):
        read_clock(0)
        with k.repeat() as while_steps_remain:
            while_steps_remain((position.get() < (context + Context.STEPS).load()) & running())
            number, iteration = k.bind(position.get()), iterations_done.get()
            step, finished = table + number * Step.WORDS, counters + number
            kernel, tasks = _follow(step + Step.KERNEL), _number(step + Step.TASKS)
            arguments = table + _number(step + Step.ARGUMENTS)
            due.set(due.get() + k.index(tasks))
            # A lone task is left to the caller, whose cache has what came before it.
            for turn in k.loop(
                0, k.bind((k.index(tasks) > 1).choose(k.index(threads), k.index(me).equals(0).cast(I64)))
            ):
                owner = (me + turn) % threads
                first, end = (k.index(ceil_div(tasks * share, threads)) for share in (owner, owner + 1))
                claims = counters + (owner + 1) * row + number  # counters go on from iteration to iteration
                with k.repeat() as go_on:
                    claimed = claims.atomic("load")
                    task = first + claimed - iteration * (end - first)
                    go_on((task < end) & running())
                    with k.when(claims.atomic("cmpxchg", claimed, claimed + 1).equals(claimed)):
                        k.call(kernel.base, None, 1, arguments.address(), context.base, scratch, task, iteration)
                        done.set(done.get() + 1)
                        with k.when(on_main_thread & (iteration & (_ITERATIONS_PER_CLOCK - 1)).equals(0)):
                            _heed_signals(k, context, pool, deadline)
            with k.when((step + Step.OVERLAPS).load().equals(0) | profiled):
                with k.when(done.get() > 0):
                    finished.atomic("add", done.get())
                _wait_while(k, lambda: (finished.atomic("load") < due.get() * (iteration + 1)) & running())
                done.set(k.const(0))
                due.set(k.const(0))
                read_clock(number + 1)
            span = (step + Step.SPAN).load()
            again = iteration + 1 < (step + Step.ITERATIONS).load()
            iterations_done.set((span > 0).choose(again.choose(iteration + 1, 0), iteration))
            position.set(k.index(number + 1) - again.choose(span, 0))
    return k


@contextmanager
def _locked(k: Function, mailbox: Pointer) -> Iterator[None]:
    k.call("pthread_mutex_lock", I32, 1, (mailbox + Mailbox.MUTEX).address())
    yield
    k.call("pthread_mutex_unlock", I32, 1, (mailbox + Mailbox.MUTEX).address())


def _serve(target: Target) -> Function:
    k = Function(target, [POINTER])
    mailbox = Pointer(k.parameters[0], I64)
    job, spins = mailbox + Mailbox.JOB, Variable(k.const(0))
    with k.repeat():
        with k.repeat() as go_on:
            go_on(job.atomic("load").equals(0) & (spins.get() > 0))
            spins.set(spins.get() - 1)
            _pause(k)
        with k.when(job.atomic("load").equals(0) & (spins.get() <= 0)), _locked(k, mailbox):
            (mailbox + Mailbox.ASLEEP).atomic("xchg", k.const(1))
            with k.repeat() as go_on:
                go_on(job.atomic("load").equals(0))
                k.call(
                    "pthread_cond_wait",
                    I32,
                    1,
                    (mailbox + Mailbox.CONDITION).address(),
                    (mailbox + Mailbox.MUTEX).address(),
                )
            (mailbox + Mailbox.ASLEEP).atomic("xchg", k.const(0))
        offer = job.atomic("load")
        with k.when(offer > 0), k.when(job.atomic("cmpxchg", offer, offer + 1).equals(offer)):
            context = Pointer(offer.convert("inttoptr", POINTER), I64)
            spins.set((context + Context.SPINS).load())
            k.call("work", None, 1, context.base, (context + Context.JOINED).atomic("add", k.const(1)))
            job.atomic("xchg", k.const(0))
    return k


def _launch(target: Target) -> tuple[Function, Value]:
    k = Function(target, [POINTER, POINTER])
    context, arrays = (Pointer(parameter, I64) for parameter in k.parameters)
    for i in k.loop(0, _number(context + Context.ARRAYS)):
        (context + Context.BASES + 1 + i).store((_follow(arrays + TUPLE_ITEMS + i) + ARRAY_DATA).load())
    threads, counters = _number(context + Context.THREADS), _follow(context + Context.COUNTERS)
    for i in k.loop(0, (threads + 1) * _number(context + Context.COUNTER_ROW)):
        (counters + i).store(k.const(0))
    (context + Context.JOINED).store(k.const(1))

    pool, offer = _follow(context + Context.POOL), context.base.convert("ptrtoint", I64)
    workers, wanted = k.bind((k.index(threads) > 1).choose(pool.atomic("load"), 0)), Variable(k.index(threads - 1))
    for worker in k.loop(1, workers + 1):
        mailbox = pool + worker * Mailbox.WORDS
        with k.when(wanted.get() > 0), k.when((mailbox + Mailbox.JOB).atomic("cmpxchg", k.const(0), offer).equals(0)):
            wanted.set(wanted.get() - 1)
            with k.when((mailbox + Mailbox.ASLEEP).atomic("load") > 0), _locked(k, mailbox):
                k.call("pthread_cond_signal", I32, 1, (mailbox + Mailbox.CONDITION).address())
    k.call("work", None, 1, context.base, k.const(0))
    # Withdraw the offers that nobody took, and see the other helpers out of the context.
    for worker in k.loop(1, workers + 1):
        job = pool + worker * Mailbox.WORDS + Mailbox.JOB
        job.atomic("cmpxchg", offer, k.const(0))
        _wait_while(k, lambda: job.atomic("load").equals(offer + 1))  # noqa: B023
    return k, (context + Context.STOP).atomic("xchg", k.const(0))
