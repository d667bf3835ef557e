"""Every speed figure, each as a ratio within one run.

    python benchmarks/run.py [--device cuda] [--source REAL_SLIDE]

The peers are installed from PyPI into .peers/, an environment of their own that borrows this one's PyTorch.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path

from harness import parser

from wsimil.models.device import pick_device

HERE = Path(__file__).parent
RUNS = [
    "embed.py",
    "embed.py --encoder vit_small_patch16_224 --scanners rgb20x",
    "embed.py --encoder resnet18 --scanners rgb20x",
    "embed.py --encoder vit_large_patch16_224 --scanners rgb20x --alone --slides 1",
    "selected.py",
    "fit.py --whole",
    "commands.py",
]
GPU_RUNS = [
    "embed.py --scanners rgb20x --cores 4",
    "embed.py --scanners rgb20x --slides 100",
    "embed.py --encoder vit_large_patch16_224 --scanners rgb20x --alone --slides 2 --fp8",
]


def install_peers(folder):
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        Path(sysconfig.get_path("purelib", vars={"base": folder}), "base.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", "lazyslide", "torchmil"], check=True)
        (folder / "installed").touch()
    return python


args = parser(__doc__).parse_args()
peers = args.peers or install_peers(HERE.parent / ".peers")
for run in RUNS + GPU_RUNS * (pick_device(args.device).type == "cuda"):
    script, *options = run.split()
    options += ["--device", args.device, "--peers", peers, *["--source", args.source] * bool(args.source)]
    subprocess.run([sys.executable, HERE / script, *options], check=True)
subprocess.run([sys.executable, HERE / "decode.py"], check=True)
