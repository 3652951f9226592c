"""Notes each round and shard in ./journal. A file ./hold-N stops the Nth step and those after it."""

import os
import time
from pathlib import Path

from bench import in_miniature


def step(name):
    if in_miniature():
        return
    with Path("journal").open("a") as file:
        file.write(f"{name} {os.getpid()}\n")
    number = len(Path("journal").read_text().splitlines())
    while any(int(path.name.removeprefix("hold-")) <= number for path in Path().glob("hold-*")):
        time.sleep(0.02)
