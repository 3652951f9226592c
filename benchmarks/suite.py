"""The whole of `bench run --suite cifar10-lt`, as it runs by default and in one process.

Run `python benchmarks/suite.py [SHARE]`. A share below 1 cuts the rounds and the test images alike.
"""

import sys
import tempfile
from pathlib import Path

from report import measure
from tabulate import tabulate

from bench.images.data_sets import load_image_set
from bench.suites.suite import load_suite


def main(share: float) -> None:
    load_image_set("cifar10")  # The first use decodes it.
    settings = load_suite("cifar10-lt", "small").settings()
    command = ["-m", "bench", "run", "--suite", "cifar10-lt", "--profile", "small"]
    command += ["--set", f"rounds={round(share * settings.rounds)}"]
    command += ["--set", f"test_size={round(share * settings.test_size)}"]
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in (("By default", []), ("One process", ["--workers", "1"])):
            seconds, *_ = measure(*command, *options, "--runs", Path(scratch, name))
            lines.append([name, seconds])
    print(tabulate(lines, ["Run", "Seconds"], "github"))


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1)
