"""The native code that fits a table of steps to a run's sizes, and runs it on the pool's threads.

Each thread starts on its own share of a step's tasks, which keeps data in its cache from step to step, and then takes
from the others' shares. Threads wait for tasks, never for each other, so a late worker delays nobody.
"""

import functools
from collections.abc import Callable

from ..llvm import system
from ..llvm.builder import Function, Pointer, Variable
from ..llvm.toolchain import compile_module
from ..llvm.values import POINTER, Value
from ..processors.target import TARGETS, Target
from ..runtime.abi import INTERRUPTED, MAX_THREADS, Context, Header, Mailbox, PoolHeader, Step
from ..symbolic.dtypes import BOOL, I32, I64
from ..symbolic.index import Index, ceil_div
from .denormals import floating_point_mode

_SPINS_BEFORE_YIELDING = 2_000
_POLL_NANOSECONDS = 100_000_000  # The callback may be slow: Python's has to wait for the GIL.
_ITERATIONS_PER_CLOCK = 16
_FEW_TASKS = 64
_LITTLE_WORK = 1 << 21  # This many operations take some tens of microseconds, if a byte moved counts as 8.


@functools.cache
def executor_code(target: Target) -> bytes:
    """Returns object code with the functions that `runtime.abi` describes. It needs only the C library."""
    plain = baseline(target)
    parts: dict[str, tuple[Function, Value | None]] = {"prepare": _prepare(plain), "launch": _launch(plain)}
    parts |= {"work": (_work(plain), None), "serve": (_serve(plain), None)}
    texts = [k.text(name, result) for name, (k, result) in parts.items()]
    imported = {name: text for k, _ in parts.values() for name, text in k.declarations.items() if name not in parts}
    return compile_module("\n".join([*texts, *imported.values()]), plain)


def baseline(target: Target) -> Target:
    """Returns the oldest target of the same architecture, since one executor serves every session of a process."""
    return [other for other in TARGETS.values() if other.architecture == target.architecture][-1]


def follow(pointer: Pointer) -> Pointer:
    """Returns the record whose address is stored at `pointer`."""
    return Pointer(pointer.load().convert("inttoptr", POINTER), I64)


def _number(pointer: Pointer) -> Index:
    return pointer.function.bind(pointer.load())


def _prepare(target: Target) -> tuple[Function, Value]:
    k = Function(target, [POINTER, POINTER, I64])
    table, sizes, most_threads = Pointer(k.parameters[0], I64), *k.parameters[1:]
    derived, patches = table + _number(table + Header.DERIVED), follow(table + Header.PATCHES)
    fits = Variable(k.const(1))
    with k.when(~(table + Header.SHAPE_FUNCTION).load().equals(0)):
        fits.set(k.call(follow(table + Header.SHAPE_FUNCTION).base, I64, 1, sizes, derived.address()))
    for i in k.loop(0, _number(table + Header.PATCH_COUNT)):
        (table + _number(patches + 2 * i)).store((derived + _number(patches + 2 * i + 1)).load())
    (table + Header.THREADS).store(_useful_threads(k, table).min(most_threads).min(MAX_THREADS).max(1))
    return k, fits.get()


def _useful_threads(k: Function, table: Pointer) -> Value:
    """A short run gets one thread: a worker that must wake, or compete for a core, can delay it many times over."""
    widest, iterations, shared_tasks, shared_work = (Variable(k.const(0)) for _ in range(4))
    for number in k.loop(0, _number(table + Header.STEPS)):
        step = table + Header.WORDS + number * Step.WORDS
        tasks = (step + Step.TASKS).load()
        widest.set(widest.get().max(tasks))
        iterations.set(iterations.get().max((step + Step.ITERATIONS).load()))
        with k.when(tasks > 1):
            shared_tasks.set(shared_tasks.get() + tasks)
            shared_work.set(shared_work.get() + (step + Step.FLOPS).load() + (step + Step.BYTES).load() * 8)
    is_long = (shared_tasks.get() > _FEW_TASKS) | (iterations.get() > 1) | (shared_work.get() > _LITTLE_WORK)
    return is_long.choose(widest.get(), 1)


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
            system.yield_processor(k)


def _poll(k: Function, context: Pointer, deadline: Variable) -> None:
    """Once the `deadline` has passed, ask the host whether to go on. The first call only sets the deadline."""
    now, callback = system.nanoseconds(k, coarse=True), follow(context + Context.POOL) + PoolHeader.POLL
    with k.when(now > deadline.get()):
        with k.when((deadline.get() > 0) & ~callback.load().equals(0)), floating_point_mode(k, k.const(False, BOOL)):
            interrupts = ~k.call(follow(callback).base, I64, 1, context.base).equals(0)
            with k.when(interrupts):
                (context + Context.STOP).atomic("xchg", k.const(INTERRUPTED))
        deadline.set(now + _POLL_NANOSECONDS)


def _work(target: Target) -> Function:
    """`work(context, me)` is one thread's part in a run. The launching thread is number 0."""
    k = Function(target, [POINTER, I64])
    context, me = Pointer(k.parameters[0], I64), k.bind(k.parameters[1])
    table, counters = follow(context + Context.TABLE), follow(context + Context.COUNTERS)
    threads, row = _number(table + Header.THREADS), _number(table + Header.COUNTER_ROW)
    scratch = k.step(follow(context + Context.SCRATCH).base, 1, (table + Header.SCRATCH_BYTES).load() * k.index(me))
    is_caller, profiled = k.index(me).equals(0), ~(context + Context.CLOCKS).load().equals(0)
    # Since the last wait, this thread has finished `done` tasks, and all threads together must finish `due`.
    done, due, deadline = (Variable(k.const(0)) for _ in range(3))

    def running() -> Value:
        return (context + Context.STOP).atomic("load").equals(0)

    def read_clock(number: Index) -> None:
        with k.when(profiled & is_caller):
            (follow(context + Context.CLOCKS) + number).store(system.nanoseconds(k))

    position, iterations_done = Variable(k.const(0)), Variable(k.const(0))
    with floating_point_mode(k, (context + Context.FLUSH_DENORMALS).load() > 0):
        read_clock(0)
        with k.repeat() as while_steps_remain:
            while_steps_remain((position.get() < (table + Header.STEPS).load()) & running())
            number, iteration = k.bind(position.get()), iterations_done.get()
            step, finished = table + Header.WORDS + number * Step.WORDS, counters + number
            kernel, tasks = follow(step + Step.KERNEL), _number(step + Step.TASKS)
            arguments = table + _number(step + Step.ARGUMENTS)
            due.set(due.get() + k.index(tasks))
            # A lone task is left to the caller, whose cache has what came before it.
            for turn in k.loop(0, k.bind((k.index(tasks) > 1).choose(k.index(threads), is_caller.cast(I64)))):
                owner = (me + turn) % threads
                first, end = (k.index(ceil_div(tasks * share, threads)) for share in (owner, owner + 1))
                claims = counters + (owner + 1) * row + number  # Counters are not reset between iterations.
                with k.repeat() as go_on:
                    claimed = claims.atomic("load")
                    task = first + claimed - iteration * (end - first)
                    go_on((task < end) & running())
                    with k.when(claims.atomic("cmpxchg", claimed, claimed + 1).equals(claimed)):
                        k.call(kernel.base, None, 1, arguments.address(), context.base, scratch, task, iteration)
                        done.set(done.get() + 1)
                        with k.when(is_caller & (iteration & (_ITERATIONS_PER_CLOCK - 1)).equals(0)):
                            _poll(k, context, deadline)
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


def _serve(target: Target) -> Function:
    """`serve(mailbox)` is a worker's whole life: it spins, then sleeps, until a context is on offer."""
    k = Function(target, [POINTER])
    mailbox = Pointer(k.parameters[0], I64)
    job, spins = mailbox + Mailbox.JOB, Variable(k.const(0))
    with k.repeat():
        with k.repeat() as go_on:
            go_on(job.atomic("load").equals(0) & (spins.get() > 0))
            spins.set(spins.get() - 1)
            _pause(k)
        with k.when(job.atomic("load").equals(0) & (spins.get() <= 0)), system.locked(k, mailbox + Mailbox.MUTEX):
            (mailbox + Mailbox.ASLEEP).atomic("xchg", k.const(1))
            with k.repeat() as go_on:
                go_on(job.atomic("load").equals(0))
                system.wait(k, mailbox + Mailbox.CONDITION, mailbox + Mailbox.MUTEX)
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
    table, counters = follow(context + Context.TABLE), follow(context + Context.COUNTERS)
    for i in k.loop(0, _number(table + Header.ARRAYS)):
        (context + Context.BASES + 1 + i).store((arrays + i).load())
    threads = _number(table + Header.THREADS)
    for i in k.loop(0, (threads + 1) * _number(table + Header.COUNTER_ROW)):
        (counters + i).store(k.const(0))
    (context + Context.JOINED).store(k.const(1))

    pool, offer = follow(context + Context.POOL), context.base.convert("ptrtoint", I64)
    started = pool + PoolHeader.WORKERS
    with k.repeat() as go_on:  # If the system refuses a thread, the others do its share.
        count = started.atomic("load")
        go_on(count < k.index(threads - 1))
        with k.when(started.atomic("cmpxchg", count, count + 1).equals(count)):
            system.start_thread(k, "serve", pool + (k.bind(count) + 1) * Mailbox.WORDS)
    workers, wanted = k.bind((k.index(threads) > 1).choose(started.atomic("load"), 0)), Variable(k.index(threads - 1))
    for worker in k.loop(1, workers + 1):
        mailbox = pool + worker * Mailbox.WORDS
        with k.when(wanted.get() > 0), k.when((mailbox + Mailbox.JOB).atomic("cmpxchg", k.const(0), offer).equals(0)):
            wanted.set(wanted.get() - 1)
            with k.when((mailbox + Mailbox.ASLEEP).atomic("load") > 0), system.locked(k, mailbox + Mailbox.MUTEX):
                system.wake(k, mailbox + Mailbox.CONDITION)
    k.call("work", None, 1, context.base, k.const(0))
    # Withdraw the offers that nobody took, and wait until the other workers have left the context.
    for worker in k.loop(1, workers + 1):
        job = pool + worker * Mailbox.WORDS + Mailbox.JOB
        job.atomic("cmpxchg", offer, k.const(0))
        _wait_while(k, lambda: job.atomic("load").equals(offer + 1))  # noqa: B023
    return k, (context + Context.STOP).atomic("xchg", k.const(0))
