"""Time each op on its declared cases, native beside Triton."""

import argparse

from wgpui.cli.follow import follow
from wgpui.cli.terminal import print_json, table
from wgpui.home import Home
from wgpui.jobs import JobStore
from wgpui.panel import bench_summary, figures, requests
from wgpui.panel.results import document_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    with JobStore(Home.default()) as store:
        job = follow(store, requests.submit_bench(store, arguments.ops))
    if arguments.json:
        print_json(document_of(job))
        return
    machine = job.result["machine"]
    print(f"\n{figures.machine_line(machine['device'])}")
    if limits := machine["limits"]:
        print(f"Measured limits: {figures.digits(limits['tflops'])} TFLOP/s, {figures.digits(limits['gb_per_s'])} GB/s")
    rows = [
        (case.op, case.case, figures.ms(case.ms("native")), figures.ms(case.ms("triton")), case.outcome, *case.rates)
        for case in bench_summary.cases_of(job.result)
    ]
    heading = ("OP", "CASE", "NATIVE", "TRITON", "TRITON IS", "BEST TFLOP/S", "BEST GB/S")
    print(f"\n{table([heading, *rows], right=[2, 3, 5, 6])}\n")
    print("\n".join([*bench_summary.remarks(job.result), bench_summary.CUT_DOWN]))
