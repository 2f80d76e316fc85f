"""Checks `colocate`'s processes and `best_sharing` on a transformer's steps. It needs PyTorch.

Usage: python tools/sharing_quality.py processes|search [URGENT+BACKGROUND ...]

`processes` sets colocate's slowdowns beside those of two plain programs, and `predict` beside both.
`search` sets best_sharing's choice beside the best of every way, with MPS's shares in steps of 10%.
Both must keep the limit on new arrivals, for three times as long as a trial. The urgent job is busy
a fifth of the time, and its limit is twice the p99 that it has alone.
"""

import contextlib
import functools
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from gpunb.device import resolve_device
from gpunb.display import markdown_table, quantity
from gpunb.experiments.interference import best_sharing, colocate, predict, profile, two_lanes
from gpunb.experiments.interference.deployment import Makers, Ways
from gpunb.experiments.interference.gpu import mps
from gpunb.experiments.interference.gpu.processes import InProcesses, Process, Starter
from gpunb.experiments.interference.gpu.serving import InThreads, Jobs, run_spell, typical_seed
from gpunb.experiments.interference.gpu.streams import Tenant
from gpunb.experiments.interference.study.transformer import step_of
from gpunb.timing.gpu import Work

PAIRS = [
    "decode+prefill",
    "decode+training",
    "prefill+training",
    "decode+decode",
    "prefill+prefill",
]
SECONDS, LOAD, SLACK = 1.0, 0.2, 2.0
LENIENCE = 1.25  # A way that misses by no more on a short run still gets the longer one.
DRAW = 1000  # of arrivals that best_sharing never meets
IN_ONE_PROCESS = ("streams", "priorities")  # A graph would ignore a split.


def maker(kind: str) -> Callable[[], Work]:
    """The SMs are counted here. Under MPS, a process would see only its share, and do less."""
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    return functools.partial(step_of, kind, "cuda:0", sms)


def seconds_a_call(job: Work) -> float:
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SECONDS:
        job()
        torch.cuda.synchronize()
        calls += 1
    return elapsed / calls


def plain_program(make: Callable[[], Work], place: int, barrier: Any, slowdowns: Any) -> None:
    """Both warm up, each runs alone, and then both run."""
    job, seconds = make(), []
    for running in ((0, 1), (0,), (1,), (0, 1)):
        barrier.wait(300)
        seconds += [seconds_a_call(job)] if place in running else []
    slowdowns[place] = seconds[2] / seconds[1]


def by_hand(kinds: list[str]) -> list[float]:
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(2), context.Array("d", [float("nan")] * 2)
    programs = [
        context.Process(target=plain_program, args=(maker(k), i, *shared))
        for i, k in enumerate(kinds)
    ]
    for program in programs:
        program.start()
    for program in programs:
        program.join()
    return list(shared[1][:])


def processes(pair: str) -> dict[str, str]:
    kinds = pair.split("+")
    measured = colocate(*map(maker, kinds), processes="turns", max_time=6)
    predicted = predict(*(profile(maker(kind)()) for kind in kinds), processes="turns")
    found = {
        "by hand": by_hand(kinds),
        "colocate": measured.slowdowns,
        "predict": predicted.slowdowns,
    }
    return {name: "{:.3f}× and {:.3f}×".format(*each) for name, each in found.items()}


@contextlib.contextmanager
def every_way(makers: Makers, starter: Starter, shares: set[int]) -> Iterator[dict[str, Jobs]]:
    """All the processes start at once, and idle until their turn."""
    card, processes = starter.card, []
    with contextlib.ExitStack() as stack:

        def start(job: str, variables: dict[str, str]) -> Process:
            processes.append(stack.enter_context(starter.process(job, makers[job], variables)))
            return processes[-1]

        daemon = stack.enter_context(mps.private_daemon(card))
        urgent, outside = start("urgent", daemon.variables), mps.OUTSIDE
        pairs = {"processes in turns": (start("urgent", outside), start("background", outside))}
        for share in sorted(shares):
            background = start("background", daemon.variables | mps.for_the_background(share))
            pairs[f"MPS, {share}% for the background"] = urgent, background
        for each in processes:
            stack.callback(each.dismiss)
        in_threads = stack.enter_context(contextlib.closing(Ways(makers, card, [])))
        ways = {w.name: stack.enter_context(w.jobs()) for w in in_threads.of(IN_ONE_PROCESS)}
        ways |= {name: InProcesses(pair) for name, pair in pairs.items()}
        daemon.require_clients(1 + len(shares))
        yield ways


@functools.cache
def checkers_starter() -> Starter:
    """One for all pairs. best_sharing has its own, and pays for starting it."""
    return Starter(resolve_device())


def tail_and_work(jobs: Jobs, rate: float, seconds: float, draw: int) -> tuple[float, float]:
    seed = typical_seed(rate, seconds, draw)
    urgent, background = run_spell(jobs, (0, 1), (rate, None), seconds, seed)
    return np.quantile(urgent.seconds, 0.99, method="higher"), background.per_second


def search(pair: str) -> dict[str, str]:
    urgent, background = map(maker, pair.split("+"))
    rate = LOAD / seconds_a_call(job := urgent())
    trial = max(2, 300 / rate)
    tenant = Tenant.move_in("urgent", job, two_lanes()[0])
    (alone,) = run_spell(InThreads([tenant]), [0], [rate], trial, typical_seed(rate, trial, DRAW))
    limit, began = SLACK * np.quantile(alone.seconds, 0.99), time.monotonic()
    found = best_sharing(urgent, background, rate=rate, p99=limit)
    row = {"limit": quantity(limit, "s"), "took": quantity(time.monotonic() - began, "s")}
    print(found.table.drop(columns="setup").to_string(), *found.warnings, sep="\n")
    shares = {*range(10, 101, 10), *map(int, re.findall(r"\d+", found.best or ""))}
    makers = {"urgent": urgent, "background": background}
    with every_way(makers, checkers_starter(), shares) as ways:
        short = {name: tail_and_work(jobs, rate, trial / 2, DRAW) for name, jobs in ways.items()}
        print(pd.DataFrame(short, ["p99_seconds", "background_per_second"]).T.to_string())
        longer = functools.cache(lambda name: tail_and_work(ways[name], rate, 3 * trial, DRAW + 1))
        by_work = sorted(short, key=lambda name: -short[name][1])
        hopeful = (name for name in by_work if short[name][0] <= LENIENCE * limit)
        best = next((name for name in hopeful if longer(name)[0] <= limit), None)
        row |= {"choice": str(found.best), "exhaustive": str(best)}
        if found.best:
            tail, work = longer(found.best)
            row["its p99 on a longer run"] = quantity(tail, "s")
            row |= {"its share of the best work": f"{work / longer(best)[1]:.1%}"} if best else {}
    return row


if __name__ == "__main__":
    check, usual = {"processes": (processes, PAIRS[:3]), "search": (search, PAIRS)}[sys.argv[1]]
    print(torch.cuda.get_device_name(0))
    for pair in sys.argv[2:] or usual:
        row = {"pair": pair} | check(pair)
        print(markdown_table([list(row), list(row.values())]), end="\n\n", flush=True)
