"""How fast the CPU pool answers the doorbell for cold experts of Flash-Next's size, beside the RAM's own speed.

    python -m benchmarks.cpu_experts [--threads 1 6 16] [--types Q2_0 IQ3_S/Q2_0] [--experts 1 4] [--rows 4]

A type after a slash is that of down, which is Q8_0 where a block does not fit its rows. Each cell is the median time
from bell to done, and the weights' bytes over that time as a share of the RAM's speed. The column for 0 experts is the
cost of the doorbell and of this script's polling, which takes a core of its own and is not subtracted. The cells of a
line take turns with each other and with the RAM's timing, which is `greenroom bench`'s.
"""

import argparse
import os
import time
from functools import partial
from itertools import cycle

import numpy as np

from greenroom import native
from greenroom.experts.cpu_experts import ExpertService
from greenroom.experts.layout import ExpertLayout
from greenroom.hardware.host import measure_ram_gb_s
from greenroom.weights.types import TYPES
from tests.support.mailbox import Mailbox, model_of, random_experts

HIDDEN, WIDTH, USED = 2560, 640, 10


def spread_over(memory, name):
    """Fills the memory with copies of one expert: the expert, and the copies' (1, copies, 3) addresses."""
    gate, _, down = name.partition("/")
    down = down or (gate if WIDTH % TYPES[gate].block_values == 0 else "Q8_0")
    expert = random_experts((gate, gate, down), 1, HIDDEN, WIDTH, np.random.default_rng(0))
    layout = ExpertLayout.of(expert)
    host_copies = memory[: len(memory) // layout.nbytes * layout.nbytes].reshape(-1, layout.nbytes)
    host_copies[:] = np.concatenate([matrix.data for matrix in expert.matrices])
    return expert, host_copies.ctypes.data + np.arange(len(host_copies))[None, :, None] * layout.nbytes + np.array(
        layout.offsets
    )


def await_done(words, bell):
    """Spins, but now and then offers its core to a worker that may be sharing it."""
    for _ in range(1_000_000):
        for _ in range(1000):
            if words[32] == bell:
                return
        os.sched_yield() if hasattr(os, "sched_yield") else time.sleep(0)
    raise TimeoutError("The pool did not answer")


def median_request(service, mailbox, order, experts, rows, seconds):
    """Seconds from bell to done. Every row names the same experts."""
    mailbox.fill(0, np.random.default_rng(0).standard_normal((rows, HIDDEN), np.float32), -1)
    words, times, clock = mailbox.words, [], time.perf_counter
    service.watch()
    stop = clock() + seconds
    while len(times) < 5 or clock() < stop:
        mailbox.experts[:rows, :experts] = [next(order) for _ in range(experts)]
        bell, started = words[0] + 1, clock()
        words[0] = bell
        await_done(words, bell)
        times.append(clock() - started)
    service.rest()
    return float(np.median(times))


def report(options):
    memory = np.ones(options.mib * 2**20 + 4096, np.uint8)  # numpy asks for huge pages, as pinned host copies do
    memory = memory[-memory.ctypes.data % 4096 :][: options.mib * 2**20]
    mailbox = Mailbox(HIDDEN, USED)
    print(f"{'type':15}{'isa':8}threads  RAM GB/s" + "".join(f"{f'{count} experts':>16}" for count in options.experts))
    for name in options.types:
        expert, host_copies = spread_over(memory, name)
        size = sum(matrix.nbytes for matrix in expert.matrices)
        order = cycle(np.random.default_rng(0).permutation(host_copies.shape[1]).tolist())
        for isa in options.isas:
            for threads in options.threads:
                with native.Pool(threads, isa) as pool:
                    service = ExpertService(pool, model_of([expert], USED), host_copies, mailbox.address)
                    timed = partial(median_request, service, mailbox, order, rows=options.rows, seconds=options.seconds)
                    ram_speed = partial(measure_ram_gb_s, threads, 8 * memory.nbytes)
                    turns = [[*map(timed, options.experts), ram_speed()] for _ in range(options.turns)]
                *times, ram = np.median(turns, 0)
                line = f"{name:15}{isa:8}{threads:7}{ram:10.1f}"
                for count, seconds in zip(options.experts, times, strict=True):
                    line += f"{seconds * 1e6:8.1f} us{count * size / seconds / 1e9 / ram:5.0%}"
                print(line, flush=True)


def main():
    spare_cores = max(1, (os.cpu_count() or 1) - 1)
    isas = native.supported_isas()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", nargs="+", default=["Q2_0", "Q4_K", "Q8_0"])
    parser.add_argument("--isas", nargs="+", choices=isas, default=isas[1:] or isas)
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({min(n, spare_cores) for n in (1, 6, 12)}))
    parser.add_argument("--experts", nargs="+", type=int, choices=range(USED + 1), default=[0, 1, 2, 3, 10])
    parser.add_argument("--rows", type=int, choices=range(1, 9), default=1, help="tokens that share each expert")
    parser.add_argument("--mib", type=int, default=1024, help="memory to cycle through: well over the CPU's caches")
    parser.add_argument("--seconds", type=float, default=0.03, help="for each turn of a cell")
    parser.add_argument("--turns", type=int, default=5)
    report(parser.parse_args())


if __name__ == "__main__":
    main()
