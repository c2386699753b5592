"""`rlpatch check` on every script in other people's checkouts: the counts, and each error, to be judged by reading.

Usage: python benchmarks/check_examples.py CHECKOUT...
A script inside a checkout of verl or SkyRL is checked against that checkout's own config.
"""

import sys
import time
from collections import Counter
from pathlib import Path

from rlpatch.check.files import check_file
from rlpatch.check.output import as_json
from rlpatch.check.readers.source import load
from rlpatch.core.errors import RlpatchError


def survey(checkout):
    counts, slowest = Counter(), 0.0
    for file in sorted(each for each in checkout.rglob("*") if each.suffix in (".sh", ".slurm") and each.is_file()):
        counts["scripts"] += 1
        began = time.process_time()
        try:
            report = as_json({str(file): check_file(load(file), {})})
        except RlpatchError as error:
            counts["refused"] += 1
            print(f"  {file}: {error}")
            continue
        slowest = max(slowest, time.process_time() - began)
        errors = [each for each in report["findings"] if each["severity"] == "error"]
        counts.update({"with a launch": bool(report["launches"]), "with an error": bool(errors)})
        for each in errors:
            print(f"  {file}:{each['line']}: {each['message']} [{each['rule']}]")
    print(f"{checkout}: {', '.join(f'{count} {what}' for what, count in counts.items())}; slowest {slowest:.1f} s")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        survey(Path(name))
