"""The Python in the users' pages runs as printed."""

import re
from pathlib import Path

import numpy as np

import bench

ROOT = Path(__file__).parents[2]


def blocks(page, language="python"):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL
    )


def test_the_api_page(cli):
    names = {"__name__": "__main__"}
    for block in blocks("api.md"):
        exec(block, names)
    assert 0.8 < names["result"].natural > names["result"].curve[0.05] > names["result"].worst_case
    assert names["records"][0].hyperparameters == {"weight": 0.8}


def test_the_plugin_page_s_defences_with_state_and_with_a_wrapper(cli):
    Path("mine.py").write_text("\n".join(blocks("plugins.md")[1:3]))
    methods = ["fedavg", "anchored", "normalised"]
    records = bench.run("digits-lt", methods, profile="smoke", attacks=["fgsm"], plugins=["mine.py"])
    assert len({record.weights_hash for record in records}) == 3
    assert records[0].notes == records[1].notes == records[2].notes


def test_the_own_data_page_with_the_plugin_page_s_attack(cli):
    defence, *_, attack = blocks("plugins.md")
    assert defence in (ROOT / "examples/my_defence.py").read_text()
    Path("bim.py").write_text(attack)
    Path("model.py").write_text(blocks("own-data.md")[0])
    Path("clinic.toml").write_text(blocks("own-data.md", "toml")[0])
    x = np.random.default_rng(0).random((30, 3, 5, 5))
    np.savez("scans.npz", x=x, y=np.arange(30) % 2, site=np.arange(30) % 3)
    options = ("--method", "fat", "--plugin", "bim.py", "--attack", "bim-3", "--set", "attack_eps=0")
    done = cli("run", "--suite", "clinic.toml", "--profile", "smoke", *options)
    assert done.returncode == 0 and "bim-3" in done.stdout.lower(), done.stderr
