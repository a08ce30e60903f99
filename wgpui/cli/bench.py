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
    cases = bench_summary.cases_of(job.result)
    families = ["native", "triton", *bench_summary.further_families(cases)]
    rows = [
        (case.op, case.case, *(figures.ms(case.ms(name)) for name in families), case.outcome, *case.rates)
        for case in cases
    ]
    heading = ("OP", "CASE", *map(str.upper, families), "TRITON IS", "BEST TFLOP/S", "BEST GB/S")
    figure_columns = [at for at, title in enumerate(heading) if title not in ("OP", "CASE", "TRITON IS")]
    print(f"\n{table([heading, *rows], right=figure_columns)}\n")
    print("\n".join([*bench_summary.remarks(job.result), bench_summary.CUT_DOWN]))
