"""`rlpatch check` on every script in other people's checkouts: the counts, and each error, to be judged by reading.

Usage: python benchmarks/check_examples.py CHECKOUT...
A script inside a checkout of verl or SkyRL is checked against that checkout's own config. One that names
a GPU, in its path or its comments, is checked for the largest that it names, and must not be called too big.
"""

import re
import sys
import time
from collections import Counter
from pathlib import Path

from rlpatch.core.errors import RlpatchError
from rlpatch.tools.check.files import check_file
from rlpatch.tools.check.memory.estimate import DEVICES
from rlpatch.tools.check.output import as_json
from rlpatch.tools.check.readers.source import load


def named_gpu(file):
    words = " ".join([file.name, *re.findall("#.*", file.read_text(errors="replace"))]).lower()
    sizes = [size for name, size in DEVICES.items() if re.search(rf"(?<![a-wyz]){name}(?![a-z\d])", words)]
    return max(sizes + list(map(int, re.findall(r"(?<!\d)(80|96|141) ?gb", words))), default=None)


def survey(checkout):
    counts, slowest = Counter(), 0.0
    for file in sorted(path for path in checkout.rglob("*") if path.suffix in (".sh", ".slurm") and path.is_file()):
        counts["scripts"] += 1
        began = time.process_time()
        try:
            report = as_json({str(file): check_file(load(file), {}, gpu_gb=named_gpu(file))})
        except RlpatchError as error:
            counts["refused"] += 1
            print(f"  {file}: {error}")
            continue
        slowest = max(slowest, time.process_time() - began)
        errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
        counts.update({"with a launch": bool(report["launches"]), "with an error": bool(errors)})
        too_big = [finding for finding in report["findings"] if finding["rule"] == "too-big" and finding not in errors]
        counts["with an estimate for a GPU that they name"] += bool(report["memory"] and named_gpu(file))
        counts["too big"] += any(finding["rule"] == "too-big" for finding in report["findings"])
        for finding in errors + too_big:
            print(f"  {file}:{finding['line']}: {finding['message']} [{finding['rule']}]")
    print(f"{checkout}: {', '.join(f'{count} {what}' for what, count in counts.items())}; slowest {slowest:.1f} s")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        survey(Path(name))
