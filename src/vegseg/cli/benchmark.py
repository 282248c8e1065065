"""Run a grid of training runs, or a paper's experiments, from a YAML file."""

import argparse

import vegseg
from vegseg.errors import VegsegError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to ``parser``."""
    parser.add_argument("file", help="a YAML file with keys such as data, networks, recipe, seeds and run_dir")


def run_command(arguments: argparse.Namespace) -> None:
    """Run the experiment and print its tables. Repeating the command resumes an interrupted experiment."""
    study = vegseg.experiments.run_file(arguments.file)
    print(study)
    if failure_count := int((study.results.runs["error"] != "").sum()):
        raise VegsegError(f"{failure_count} run(s) failed, each with an error.txt in its directory. Rerun to retry.")
