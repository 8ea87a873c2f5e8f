"""`fapr doctor`."""

import argparse


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "say which back end each op uses and why, and try each once"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("folder", nargs="?", metavar="RUN", help="also show this run's precision and routed share")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from fapr_fast.doctor import HEADER, describe_machine, describe_run, examine

    print(*describe_machine(), *(describe_run(args.folder) if args.folder else ()), "", sep="\n", flush=True)
    findings = examine()
    print(HEADER, *findings, sep="\n")
    return 1 if any(finding.problem for finding in findings) else 0
